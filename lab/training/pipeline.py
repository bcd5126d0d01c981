"""Train every model component, each on its own population of synthetic subjects."""

from collections.abc import Sequence
from pathlib import Path

from rangegate.lab.simulator import HeadModel
from rangegate.lab.simulator.population import Population
from rangegate.lab.training.detector import train_detector, train_face_classifier
from rangegate.lab.training.embedding_calibration import train_embedding_calibration
from rangegate.lab.training.morphable_model import train_morphable_model
from rangegate.lab.training.occlusion import train_occlusion_classifier
from rangegate.lab.training.portraits import PortraitCollection
from rangegate.lab.training.residual_model import train_residual_model
from rangegate.lab.training.score_calibration import fit_score_calibration
from rangegate.lab.training.trials import run_trials
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.model import DEFAULT_MODEL, Model
from rangegate.matcher.recognizer import Recognizer


def train_model(
    output_directory: Path,
    head_models: Sequence[HeadModel],
    seed: int = 0,
    scale: float = 1.0,
    embedding_inputs: tuple[EmbeddingModel, list[PortraitCollection]] | None = None,
) -> None:
    """Write a model to `output_directory`. `scale` multiplies the number of subjects.

    Without `embedding_inputs`, the bundled embedding calibration is copied.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    detector = train_detector(Population(head_models, seed, "detector"), round(7000 * scale))
    detector.save(output_directory)
    train_recognition_components(output_directory, head_models, seed, scale)
    model = Model(output_directory)
    population = Population(head_models, seed, "occlusion")
    train_occlusion_classifier(population, round(1500 * scale), model).save(output_directory)
    if embedding_inputs:
        population = Population(head_models, seed, "photographs")
        calibration = train_embedding_calibration(
            population, round(800 * scale), model, *embedding_inputs
        )
        calibration.save(output_directory)
    else:
        DEFAULT_MODEL.embedding_calibration.save(output_directory)


def train_recognition_components(
    output_directory: Path, head_models: Sequence[HeadModel], seed: int, scale: float
) -> None:
    """Train the components that score range data. `output_directory` must contain a detector."""
    model = Model(output_directory)

    def make_population(purpose: str, subject_count: int) -> tuple[Population, int]:
        return Population(head_models, seed, purpose), round(subject_count * scale)

    train_morphable_model(*make_population("faces", 1200)).save(output_directory)
    train_face_classifier(*make_population("verifier", 700), model).save(output_directory)
    train_residual_model(*make_population("likeness", 4000), model).save(output_directory)
    fit_score_calibration(run_trials(*make_population("trials", 2800), Recognizer(model))).save(
        output_directory
    )
