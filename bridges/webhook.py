"""Post events to a URL, signed according to the Standard Webhooks specification."""

import base64
import hmac
import os
import ssl
import time
import uuid
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from rangegate.bridges.forwarder import DeliveryError, read_secret
from rangegate.common.errors import SetupError
from rangegate.common.files import write_private_file
from rangegate.common.hosts import is_loopback
from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client.grants import DecisionRecord, Grant, Health

SECRET_PREFIX = "whsec_"
MIN_SECRET_BYTES = 24
REQUEST_TIMEOUT_S = 15.0


def create_secret(path: Path) -> None:
    secret = SECRET_PREFIX + base64.b64encode(os.urandom(32)).decode()
    write_private_file(path, f"{secret}\n".encode(), exclusive=True)


class WebhookSink:
    """An EventSink over HTTP. It follows no redirect, which could leak names to another host."""

    def __init__(self, url: str, secret_file: Path, ca_file: Path | None = None) -> None:
        try:
            self._url = urlsplit(url)
            self._host, self._port = self._url.hostname or "", self._url.port
            if self._url.scheme not in ("http", "https") or not self._host or self._url.username:
                raise ValueError("write it as https://HOST/PATH, with no user name")
            if self._url.scheme == "http" and not is_loopback(self._host):
                raise ValueError("events name people, so another machine needs https")
            self._tls_context = ssl.create_default_context(cafile=ca_file)
        except (OSError, ValueError) as error:
            raise SetupError(f"the webhook's URL or authority: {error}") from error
        try:
            self._secret = base64.b64decode(
                read_secret(secret_file).removeprefix(SECRET_PREFIX), validate=True
            )
        except ValueError:
            self._secret = b""
        if len(self._secret) < MIN_SECRET_BYTES:
            raise SetupError(f"{secret_file} is no secret; make one with `rangegate webhook-key`")

    def send_grant(self, grant: Grant, timeout_s: float) -> None:
        self._post_event("grant", f"grant_{grant.id}", grant, timeout_s)

    def send_record(self, record: DecisionRecord) -> None:
        self._post_event("record", f"record_{record.id}", record, REQUEST_TIMEOUT_S)

    def send_health(self, health: Health) -> None:
        self._post_event("health", f"health_{uuid.uuid4().hex}", health, REQUEST_TIMEOUT_S)

    def _post_event(self, event_type: str, message_id: str, data: object, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        timestamp = str(int(time.time()))
        body = msgspec.json.encode(
            {"type": event_type, "timestamp": get_current_timestamp(), "data": data}
        )
        signature = hmac.digest(
            self._secret, f"{message_id}.{timestamp}.".encode() + body, "sha256"
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        path = (self._url.path or "/") + (f"?{self._url.query}" if self._url.query else "")
        try:
            with closing(self._create_connection(max(timeout_s, 0.001))) as connection:
                connection.connect()
                if time.monotonic() >= deadline:  # DNS resolution ignores the timeout
                    raise DeliveryError("connecting took too long")
                connection.request("POST", path, body, headers)
                status = connection.getresponse().status
        except (OSError, HTTPException) as error:
            raise DeliveryError(
                f"{type(error).__name__}: {getattr(error, 'strerror', '') or ''}"
            ) from error
        if status // 100 != 2:
            raise DeliveryError(f"it answered {status}")

    def _create_connection(self, timeout_s: float) -> HTTPConnection:
        if self._url.scheme == "http":
            return HTTPConnection(self._host, self._port, timeout_s)
        return HTTPSConnection(self._host, self._port, timeout=timeout_s, context=self._tls_context)
