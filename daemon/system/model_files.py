"""Locates, loads and downloads the two pretrained networks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from rangegate.common.errors import ErrorCode, SetupError
from rangegate.common.files import atomic_write
from rangegate.daemon.config import Config
from rangegate.daemon.system.paths import get_system_directory
from rangegate.gallery.errors import RefusedError, UnavailableError
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.onnx_model import OnnxModel

FETCH_COMMAND = "rangegate models fetch"
MISSING_MODEL_WARNING = (
    "there is no face network, and on a coarse camera shape and appearance alone turn enrolled "
    "people away about every other time"
)
MISSING_DETECTOR_WARNING = (
    "there is no image detector, and the range detector alone misses some faces with long hair"
)

_HUB_REPOSITORIES: dict[type[OnnxModel], str] = {
    EmbeddingModel: "opencv/face_recognition_sface",
    ImageDetector: "opencv/face_detection_yunet",
}
_MAX_FILE_BYTES = max(network_type.size_bytes for network_type in _HUB_REPOSITORIES)


def load_network[Network: OnnxModel](network_type: type[Network], config: Config) -> Network | None:
    """Return the network, or None if it is not installed. Raises SetupError for an invalid file."""
    if config.embedding and not os.path.isdir(config.embedding.folder):
        raise UnavailableError(
            f"embedding.folder: there is no folder {config.embedding.folder}; "
            f"correct the setting, or run `{FETCH_COMMAND}` with the same settings"
        )
    if configured_directory := _get_configured_directory(config):
        directories = [configured_directory]
    else:
        directories = [_get_user_directory(), _get_system_model_directory()]
    for directory in directories:
        model_path = directory / network_type.filename
        if os.path.exists(model_path):
            try:
                return network_type(_read_model_file(model_path))
            except (OSError, ValueError) as error:
                raise SetupError(
                    f"{model_path} cannot be used ({error}); run `{FETCH_COMMAND}`"
                ) from error
    return None


def fetch_networks(config: Config, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Install the files `sources`, or else both networks from their publisher's hub.

    Yield each installed path. As root, the default directory is the system-wide one.
    """
    directory = _get_configured_directory(config)
    if directory is None:
        directory = _get_system_model_directory() if os.geteuid() == 0 else _get_user_directory()
    for source in sources:
        yield _install_file(_read_model_file(source), list(_HUB_REPOSITORIES), source, directory)
    for network_type in () if sources else _HUB_REPOSITORIES:
        model_path = directory / network_type.filename
        if not (
            model_path.is_file() and network_type.is_expected_file(_read_model_file(model_path))
        ):
            _install_file(_download_model(network_type), [network_type], "the download", directory)
        yield model_path


def _install_file(
    content: bytes, network_types: list[type[OnnxModel]], source: Path | str, directory: Path
) -> Path:
    """Write `content` to `directory`, as whichever of `network_types` its hash identifies."""
    network_type = next((kind for kind in network_types if kind.is_expected_file(content)), None)
    if network_type is None:
        filenames = " or ".join(kind.filename for kind in network_types)
        raise RefusedError(f"{source} is not {filenames}: its SHA-256 differs")
    model_path = directory / network_type.filename
    # The service runs as another user, who must be able to read it whatever the umask was.
    previous_umask = os.umask(0o022)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with atomic_write(model_path, 0o644) as temporary_path:
            temporary_path.write_bytes(content)
    finally:
        os.umask(previous_umask)
    return model_path


def _get_configured_directory(config: Config) -> Path | None:
    directory = config.embedding.folder if config.embedding else os.environ.get("RANGEGATE_MODELS")
    return Path(directory) if directory else None


def _get_user_directory() -> Path:
    return platformdirs.user_data_path("rangegate-models")


def _get_system_model_directory() -> Path:
    return get_system_directory("usr/local/share") / "models"


def _read_model_file(model_path: Path) -> bytes:
    """Read at most one byte more than the larger network, enough to reject a longer file."""
    with model_path.open("rb") as file:
        return file.read(_MAX_FILE_BYTES + 1)


def _download_model(network_type: type[OnnxModel]) -> bytes:
    repository, filename = _HUB_REPOSITORIES[network_type], network_type.filename
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    with TemporaryDirectory(prefix="rangegate-") as cache_directory:
        try:
            download_path = hf_hub_download(
                repository, filename, cache_dir=cache_directory, token=False
            )
            return _read_model_file(Path(download_path))
        except Exception as error:  # from the hub client, its HTTP library or the OS
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise RefusedError(
                f"could not download {filename} from {repository} ({cause})",
                code=ErrorCode.DOWNLOAD_FAILED,
                advice="; download it elsewhere, and give --from FILE",
            ) from error
