"""Conditional requests to the REST API."""

from concurrent.futures import ThreadPoolExecutor

import requests


def test_stale_etag_gives_412_for_people_and_groups(console):
    console.call_api("PUT", "groups/Night", {"checkpoints": "all"})
    person = console.call_api("POST", "people", {"name": "Nora"})["person"]
    for method, path in ("PATCH", f"people/{person['id']}"), ("PUT", "groups/Night"):
        stale_headers = {"If-Match": console.send_request("GET", path).headers["ETag"]}
        first = console.send_request(
            method, path, headers=stale_headers, json={"checkpoints": "none"}
        )
        assert (
            first.headers["ETag"]
            == console.send_request("GET", path).headers["ETag"]
            != stale_headers["If-Match"]
        )
        response = console.send_request(
            method, path, headers=stale_headers, json={"checkpoints": "all"}
        )
        assert response.status_code == 412
        assert console.send_request("DELETE", path, headers=stale_headers).status_code == 412
        assert console.call_api("GET", path)["checkpoints"] == "none"
        current_headers = {"If-Match": f'"other", W/{first.headers["ETag"]}'}
        assert console.send_request(method, path, headers=current_headers, json={}).ok
    overwrite = {"headers": {"If-None-Match": "*"}, "json": {"checkpoints": "all"}}
    assert console.send_request("PUT", "groups/night", **overwrite).status_code == 412


def test_only_one_concurrent_conditional_edit_succeeds(console):
    person = console.call_api("POST", "people", {"name": "Sam"})["person"]

    def set_card(card):
        url, token = f"{console.base_url}/api/v1/people/{person['id']}", console.tokens["reception"]
        headers = {"If-Match": f'"{person["etag"]}"', "Authorization": f"Bearer {token}"}
        with requests.Session() as session:
            session.trust_env = False
            return session.patch(url, json={"card": card}, headers=headers).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(set_card, range(7000, 7006))) == [200] + [412] * 5
