"""A checkpoint's MQTT topics, and their Home Assistant discovery messages."""

import re
from importlib.metadata import version

import msgspec

# An expired grant renders as an empty message, which Home Assistant ignores.
_GRANT_VALUE_TEMPLATE = (
    "{% if as_datetime(value_json.expires) > utcnow() %}"
    "{{ {'event_type': 'granted', 'person': value_json.person, 'id': value_json.id,"
    " 'person_id': value_json.person_id} | tojson }}"
    "{% endif %}"
)


class MqttTopics:
    def __init__(self, checkpoint: str, prefix: str, discovery_prefix: str) -> None:
        self.checkpoint = checkpoint
        self.discovery_prefix = discovery_prefix
        base_topic = f"{prefix}/{checkpoint}"
        self.grant = f"{base_topic}/grant"
        self.record = f"{base_topic}/record"
        self.health = f"{base_topic}/health"
        self.availability = f"{base_topic}/availability"


def build_discovery_messages(topics: MqttTopics) -> dict[str, bytes]:
    """Return the discovery payloads for `topics`, keyed by the topic that retains each."""
    # A node id allows only ASCII letters, digits, `_` and `-`. Escaping keeps it unique per door.
    node_id = "rangegate_" + re.sub(
        r"[^a-zA-Z0-9-]", lambda match: f"_{ord(match[0]):x}_", topics.checkpoint
    )
    health_topics = {"state_topic": topics.health, "availability_topic": topics.availability}
    entities: dict[tuple[str, str], dict[str, object]] = {
        # No availability topic: a reconnection would change the state and trigger automations.
        ("event", "grant"): {
            "name": "Grant",
            "state_topic": topics.grant,
            "event_types": ["granted"],
            "value_template": _GRANT_VALUE_TEMPLATE,
        },
        ("binary_sensor", "problem"): {
            "name": "Problem",
            "device_class": "problem",
            "value_template": "{{ 'OFF' if value_json.state == 'ready' else 'ON' }}",
            "json_attributes_topic": topics.health,
            **health_topics,
        },
        ("sensor", "people"): {
            "name": "People enrolled",
            "state_class": "measurement",
            "value_template": "{{ value_json.people }}",
            **health_topics,
        },
    }
    device = {"identifiers": [node_id], "name": topics.checkpoint, "model": "rangegate checkpoint"}
    origin = {"name": "rangegate", "sw_version": version("rangegate")}
    return {
        f"{topics.discovery_prefix}/{component}/{node_id}/{name}/config": msgspec.json.encode(
            entity | {"unique_id": f"{node_id}_{name}", "device": device, "origin": origin}
        )
        for (component, name), entity in entities.items()
    }
