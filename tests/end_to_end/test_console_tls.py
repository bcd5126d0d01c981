"""The console over TLS."""

import subprocess

import pytest
import requests

from rangegate.gallery.location import Location
from tests.support.cli import run_cli
from tests.support.console_process import ConsoleProcess


def test_non_loopback_host_requires_tls(exit_stack, state_directory, tmp_path):
    process = run_cli("console", "--host", "0.0.0.0", "--state", state_directory, expected_status=2)
    assert "console.certificate" in process.stderr
    certificate, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    openssl_arguments = (
        "req -x509 -nodes -newkey ed25519 -subj /CN=console -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", *openssl_arguments.split(), "-out", certificate, "-keyout", key_path],
        check=True,
    )
    (config_path := tmp_path / "tls.toml").write_text(
        f"console = {{certificate = '{certificate}', private_key = '{key_path}'}}"
    )
    console = ConsoleProcess(
        exit_stack, ["--state", state_directory, "--config", config_path], Location(state_directory)
    )
    assert console.base_url.startswith("https://")
    assert console.send_request("GET", "people", verify=certificate).json()["total"] == 3
    assert "Secure" in console.http.get(console.address, verify=certificate).headers["Set-Cookie"]
    with pytest.raises(requests.ConnectionError):
        console.http.get(console.base_url.replace("https", "http"))
