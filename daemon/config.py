"""The TOML configuration. An unknown key or an unsafe value stops start-up."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from rangegate.common.errors import SetupError
from rangegate.common.files import read_toml
from rangegate.daemon.events.endpoints import check_endpoint
from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings, RotationDegrees
from rangegate.gallery.repositories.settings import MAX_RETENTION, Retention
from rangegate.matcher.scoring.thresholds import Budget

MAX_STALENESS_H = 24.0
RESTART_REQUIRED_KEYS = (
    "checkpoint",
    "embedding",
    "events.publish",
    "events.publish_replay",
    "files",
    "metrics",
    "model",
    "network",
    "scanner.driver",
    "scanner.options",
    "scanner.rotate",
    "server",
    "template_updates",
)
ADDRESS_PATTERN = r"[\w.*:\[\]-]+:\d{1,5}\Z"

DisplayLanguage = Literal["en", "de", "es", "fr", "pt"]


class SettingsSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the TOML file."""


class FalseAcceptSettings(SettingsSection, frozen=True):
    """The target FPIR (1:N), the target FMR (1:1) and the attack accept rate limit (IAPAR)."""

    identify: float = Budget.target_fpir
    claim: float = Budget.target_fmr
    copied_picture: float = Budget.max_attack_accept_rate

    def __post_init__(self) -> None:
        _ = self.operating_point  # raises ValueError for an unsafe rate

    @property
    def operating_point(self) -> Budget:
        return Budget(
            target_fpir=self.identify,
            target_fmr=self.claim,
            max_attack_accept_rate=self.copied_picture,
        )


class EventSettings(SettingsSection, frozen=True):
    publish_live: str | None = msgspec.field(name="publish", default=None)
    publish_replay: str | None = None
    expiry_s: Annotated[float, Meta(ge=0.1, le=10)] = 3.0

    def __post_init__(self) -> None:
        for setting, endpoint in (
            ("publish", self.publish_live),
            ("publish_replay", self.publish_replay),
        ):
            if endpoint is not None:
                check_endpoint(endpoint, setting=setting)
        if self.publish_live is not None and self.publish_live == self.publish_replay:
            raise ValueError("`publish_replay` must differ from `publish`")


class ScannerSettings(SettingsSection, frozen=True):
    driver: str
    options: dict[str, Any] = {}  # the driver checks these
    trigger: Literal["continuous", "request"] = "continuous"
    rotate: RotationDegrees = 0  # clockwise
    timeout_s: Annotated[float, Meta(ge=0.1)] = 60.0  # a longer capture means a hung driver


class NetworkSettings(SettingsSection, frozen=True):
    """TCP sockets for other machines, in addition to the local ones. All require a listed key."""

    events: Annotated[str, Meta(pattern=rf"^tcp://{ADDRESS_PATTERN}")]
    control: Annotated[str, Meta(pattern=rf"^tcp://{ADDRESS_PATTERN}")]
    guidance: Annotated[str, Meta(pattern=rf"^tcp://{ADDRESS_PATTERN}")] | None = None


class ConsoleDoorSettings(SettingsSection, frozen=True):
    """How the console reaches a daemon on another machine."""

    events: str
    key: str | None = None  # a file from `clients add`


class DisplaySettings(SettingsSection, frozen=True):
    language: DisplayLanguage | None = None  # by default, that of each display's browser
    texts: dict[str, Annotated[str, Meta(max_length=1000)]] = {}  # replace the catalog's
    screen_light: bool = True  # turn white while a face is too dark


class ConsoleSettings(SettingsSection, frozen=True):
    """Settings of the web console. The daemon ignores them."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    certificate: str | None = None  # a PEM file, and its private key in the same or another file
    private_key: str | None = None
    doors: dict[str, ConsoleDoorSettings] = {}
    display: DisplaySettings = msgspec.field(default_factory=DisplaySettings)


class MetricsSettings(SettingsSection, frozen=True):
    listen: Annotated[str, Meta(pattern=rf"^{ADDRESS_PATTERN}")]


class ServerSettings(SettingsSection, frozen=True):
    """The PostgreSQL server that a site's doors share."""

    url: Annotated[str, Meta(pattern=r"^postgres(ql)?://")]
    max_staleness_h: Annotated[float, Meta(gt=0, le=24 * 365)] = MAX_STALENESS_H

    def __post_init__(self) -> None:
        if re.search(r"://[^@]*:.*@|password=", unquote(self.url)):
            raise ValueError("`url` must hold no password; that comes from the credential")


class ThrottleSettings(SettingsSection, frozen=True):
    failures: Annotated[int, Meta(ge=1, le=1000)] = 5
    within_s: Annotated[float, Meta(ge=1, le=3600)] = 60.0
    pause_s: Annotated[float, Meta(ge=0.1, le=30)] = 5.0


class RecordingSettings(SettingsSection, frozen=True):
    enabled: bool = False
    keep_days: Annotated[float, Meta(gt=0, le=MAX_RETENTION.recording_days)] | None = None
    max_mb: Annotated[int, Meta(ge=1)] = 2000


class TemplateUpdateSettings(SettingsSection, frozen=True):
    enabled: bool = True


class AuditSettings(SettingsSection, frozen=True):
    keep_days: Annotated[float, Meta(ge=1, le=MAX_RETENTION.audit_days)] | None = None


class CaptureZone(SettingsSection, frozen=True):
    """The range of sensor-to-nose distances in which a stream's faces are processed."""

    near_mm: Annotated[float, Meta(ge=0)] = 300.0
    far_mm: Annotated[float, Meta(le=3000)] = 1500.0

    def __post_init__(self) -> None:
        if not self.near_mm + 100 <= self.far_mm:
            raise ValueError(
                f"`far_mm` must be at least 100 more than `near_mm` (far_mm={self.far_mm:g}, "
                f"near_mm={self.near_mm:g})"
            )

    def contains_distance(self, distance_mm: float) -> bool:
        return self.near_mm <= distance_mm <= self.far_mm


class DirectorySettings(SettingsSection, frozen=True):
    folder: Annotated[str, Meta(min_length=1)]


class Config(SettingsSection, frozen=True):
    checkpoint: Annotated[str, Meta(pattern=r"^\w[\w .-]*\Z", max_length=64)] = "default"
    require_card: bool = False
    false_accepts: FalseAcceptSettings = FalseAcceptSettings()
    events: EventSettings = EventSettings()
    scanner: ScannerSettings | None = None
    network: NetworkSettings | None = None
    server: ServerSettings | None = None
    metrics: MetricsSettings | None = None
    console: ConsoleSettings = msgspec.field(default_factory=ConsoleSettings)
    files: FileSettings = DEFAULT_FILE_SETTINGS
    zone: CaptureZone = CaptureZone()
    throttle: ThrottleSettings = ThrottleSettings()
    recording: RecordingSettings = RecordingSettings()
    template_updates: TemplateUpdateSettings = TemplateUpdateSettings()
    audit: AuditSettings = AuditSettings()
    embedding: DirectorySettings | None = None  # contains the pretrained networks
    model: DirectorySettings | None = None  # written by `rangegate train`

    @property
    def retention(self) -> Retention:
        """The retention periods set in the file. For an unset one, the stored period applies."""
        return Retention(self.audit.keep_days, self.recording.keep_days)

    @property
    def max_staleness_s(self) -> float:
        """The replica's maximum age. A default applies to a command run without `[server]`."""
        return 3600 * (self.server.max_staleness_h if self.server else MAX_STALENESS_H)

    def to_audit_dict(self) -> dict[str, object]:
        """Return the settings without the driver's options, which may contain a password."""
        settings: dict[str, object] = msgspec.to_builtins(self)
        return settings | {"scanner": self.scanner.driver if self.scanner else None}


def get_setting(config: Config, key: str) -> object:
    """Return the value of the dotted TOML `key` in `config`, or None if it is absent."""
    value = msgspec.to_builtins(config)
    for name in key.split("."):
        value = (value or {}).get(name)
    return value


def get_restart_required_keys(running_config: Config, new_config: Config) -> list[str]:
    """Return the keys that differ between the two configurations and cannot be reloaded."""
    return [
        key
        for key in RESTART_REQUIRED_KEYS
        if get_setting(running_config, key) != get_setting(new_config, key)
    ]


def load_config(path: Path | None, checkpoint: str | None = None) -> Config:
    """Read the file at `path`, if any. `checkpoint` is the default checkpoint name."""
    defaults = {"checkpoint": checkpoint} if checkpoint else {}
    if path is None:
        return msgspec.convert(defaults, Config)
    try:
        return msgspec.convert(defaults | read_toml(path), Config)
    except (OSError, ValueError) as error:
        raise SetupError(f"configuration {path}: {error}".replace("`$.", "`")) from error
