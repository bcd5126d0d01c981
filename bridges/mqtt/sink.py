"""Publish events to an MQTT 5 broker."""

import math
import ssl
import threading
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import structlog
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from rangegate.bridges.forwarder import DeliveryError
from rangegate.bridges.mqtt.home_assistant import MqttTopics, build_discovery_messages
from rangegate.common.errors import SetupError
from rangegate.common.hosts import is_loopback
from rangegate.daemon.client.grants import DecisionRecord, Grant, Health

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
KEEPALIVE_S = 10

log = structlog.get_logger()


class MqttSink:
    """An EventSink that connects, and reconnects, to the broker in the background."""

    def __init__(
        self,
        url: str,
        topics: MqttTopics,
        *,
        password: str | None,
        ca_file: Path | None,
        allow_unencrypted: bool,
    ) -> None:
        self._topics = topics
        self._retained_payloads = {topics.availability: b"online"} | build_discovery_messages(
            topics
        )
        self._reason_codes: dict[int, ReasonCode] = {}  # acknowledgments, by message id
        self._acknowledgment_condition = threading.Condition()
        self._client = client = paho.Client(CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        try:
            url_parts = urlsplit(url)
            if (
                url_parts.scheme not in DEFAULT_PORTS
                or not url_parts.hostname
                or url_parts.password
            ):
                raise ValueError("write it as mqtts://USER@HOST:PORT, with no password")
            if url_parts.scheme == "mqtts":
                client.tls_set_context(ssl.create_default_context(cafile=ca_file))
            elif not (allow_unencrypted or is_loopback(url_parts.hostname)):
                raise ValueError(
                    "events name people, so another machine needs mqtts, or --unencrypted"
                )
            if url_parts.username:
                client.username_pw_set(unquote(url_parts.username), password)
            client.connect_async(
                url_parts.hostname, url_parts.port or DEFAULT_PORTS[url_parts.scheme], KEEPALIVE_S
            )
        except (OSError, ValueError) as error:
            raise SetupError(f"the broker's URL or authority: {error}") from error
        client.will_set(topics.availability, b"offline", qos=1, retain=True)
        client.reconnect_delay_set(min_delay=1, max_delay=10)
        client.on_connect, client.on_publish = self._handle_connect, self._handle_publish
        client.on_connect_fail = lambda *_: log.warning("cannot reach the broker, or trust it")
        client.loop_start()

    def send_grant(self, grant: Grant, timeout_s: float) -> None:
        """Publish `grant` at QoS 0, unretained. The broker discards it after `timeout_s`."""
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.MessageExpiryInterval = max(math.floor(timeout_s), 1)
        self._require_connection()  # otherwise paho might queue the grant
        payload = msgspec.json.encode(grant)
        if self._client.publish(self._topics.grant, payload, qos=0, properties=properties).rc:
            raise DeliveryError("the connection was lost")

    def send_record(self, record: DecisionRecord) -> None:
        """Publish `record` at QoS 1, and block while paho retransmits until it is acknowledged."""
        self._require_connection()
        message_info = self._client.publish(self._topics.record, msgspec.json.encode(record), qos=1)
        with self._acknowledgment_condition:
            self._acknowledgment_condition.wait_for(lambda: message_info.mid in self._reason_codes)
            reason_code = self._reason_codes[message_info.mid]
            self._reason_codes.clear()
        if reason_code.is_failure:
            raise DeliveryError(f"the broker answered: {reason_code}")

    def send_health(self, health: Health) -> None:
        payload = self._retained_payloads[self._topics.health] = msgspec.json.encode(health)
        self._client.publish(self._topics.health, payload, retain=True)

    def close(self) -> None:
        reason_code = ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message")
        self._client.disconnect(reason_code)
        self._client.loop_stop()

    def _require_connection(self) -> None:
        if not self._client.is_connected():
            raise DeliveryError("the broker is out of reach")

    def _handle_connect(
        self,
        client: paho.Client,
        _userdata: Any,
        _flags: Any,
        reason_code: ReasonCode,
        _properties: Any,
    ) -> None:
        if reason_code.is_failure:
            log.warning("the broker refused the connection", cause=str(reason_code))
            return
        log.info("connected to the broker")
        for topic, payload in list(self._retained_payloads.items()):  # a restart may have lost them
            client.publish(topic, payload, retain=True)

    def _handle_publish(
        self,
        _client: paho.Client,
        _userdata: Any,
        message_id: int,
        reason_code: ReasonCode,
        _properties: Any,
    ) -> None:
        with self._acknowledgment_condition:
            self._reason_codes[message_id] = reason_code
            self._acknowledgment_condition.notify()
