"""Creates the recognizer and the recognition service from the configuration."""

from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

from rangegate.common.errors import SetupError
from rangegate.daemon.config import Config
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.system.model_files import load_network
from rangegate.gallery.errors import StoreError, UnavailableError
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.model import DEFAULT_MODEL, Model
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.templates.template import Template
from rangegate.matcher.warmup import warm_up_recognizer

_SENSOR_SAMPLE_SIZE = 25  # templates read to infer the type of the enrollment sensor


def configured_recognizer(config: Config) -> Recognizer:
    """Load the models that `config` selects. Raises SetupError, with the remedy, on failure."""
    model = DEFAULT_MODEL
    if config.model:
        try:
            model = Model(Path(config.model.folder)).load_components()
            warm_up_recognizer(Recognizer(model))  # also rejects a model that detects no face
        except (OSError, EOFError, ValueError, TypeError, BadZipFile) as error:
            # A missing directory may be on a disk that is not mounted yet.
            error_type = SetupError if model.directory.is_dir() else UnavailableError
            raise error_type(
                f"model.folder: {error}; "
                "specify a directory that this version's `rangegate train` wrote"
            ) from error
    return Recognizer(
        model, load_network(EmbeddingModel, config), load_network(ImageDetector, config)
    )


def is_low_resolution_sensor(config: Config, people: PeopleRepository | None) -> bool:
    """Infer the sensor type from the driver in `config`, or from the templates of `people`."""
    if config.scanner and config.scanner.driver == "realsense":
        return True
    if people is None:
        return False
    is_coarse = []
    for person in people.list_page(_SENSOR_SAMPLE_SIZE):
        if not person.views:
            continue
        with suppress(StoreError, ValueError):  # a corrupt template is reported when it is used
            template = Template.from_bytes(people.templates.read_template(person.row_id))
            quality_level = QualityLevel.from_noise(template.effective_noise_mm)
            is_coarse.append(quality_level is not QualityLevel.FINE)
    return 2 * sum(is_coarse) > len(is_coarse)


def create_recognition_service(
    store: Store, config: Config, *, defers_rebuild: bool = False
) -> RecognitionService:
    return RecognitionService(
        store, configured_recognizer(config), config, defers_rebuild=defers_rebuild
    )
