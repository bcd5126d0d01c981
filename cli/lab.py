"""The `simulate` and `train` commands, which generate synthetic scans and train the model."""

from pathlib import Path

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options
from rangegate.cli.output import escape_unprintable, print_line, show_progress

_HEAD_MODEL_PATH = click.Path(exists=True, path_type=Path)


@click.command("simulate", context_settings={"show_default": True})
@click.argument("output_directory", metavar="OUT", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--heads",
    "head_model_path",
    type=_HEAD_MODEL_PATH,
    help="ICT-FaceKit or GNM, instead of the shipped head.",
)
@click.option(
    "--people", "enrolled_count", type=click.IntRange(min=0), default=10, help="How many to enroll."
)
@click.option(
    "--strangers",
    "impostor_count",
    type=click.IntRange(min=0),
    default=5,
    help="How many impostors.",
)
@click.option("--sensor", default="vivid", help="The kind of scanner to imitate.")
@click.option("--smile", "include_smile", is_flag=True, help="Enroll a smiling view too.")
@click.option("--infrared", "include_infrared", is_flag=True, help="Write infrared images too.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Chooses the people.")
@context_options
def simulate_dataset(
    _: CommandContext,
    output_directory: Path,
    head_model_path: Path | None,
    enrolled_count: int,
    impostor_count: int,
    sensor: str,
    include_smile: bool,
    include_infrared: bool,
    seed: int,
) -> None:
    """Write a labelled set of scans of synthetic people."""
    from rangegate.lab.simulator import load_heads, write_dataset

    try:
        with show_progress("Simulating", enrolled_count + impostor_count) as advance:
            write_dataset(
                output_directory,
                load_heads(head_model_path),
                enrolled_count=enrolled_count,
                impostor_count=impostor_count,
                sensor=sensor,
                include_smile=include_smile,
                include_infrared=include_infrared,
                seed=seed,
                on_progress=advance,
            )
    except ValueError as error:
        raise click.UsageError(escape_unprintable(str(error))) from error
    print_line(
        f"wrote {escape_unprintable(str(output_directory))} "
        f"(people: {enrolled_count}, strangers: {impostor_count})"
    )


@click.command("train", context_settings={"show_default": True})
@click.argument("output_directory", metavar="OUT", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--heads",
    "head_model_paths",
    type=_HEAD_MODEL_PATH,
    multiple=True,
    help="ICT-FaceKit or GNM, besides the shipped head. It may be given for each.",
)
@click.option(
    "--portraits",
    "portrait_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Aligned photographs of real people, to calibrate the embedding model on.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Chooses the people.")
@click.option("--scale", type=float, default=1.0, help="Multiplies the number of people.")
@context_options
def train_parameters(
    context: CommandContext,
    output_directory: Path,
    head_model_paths: tuple[Path, ...],
    portrait_directory: Path | None,
    seed: int,
    scale: float,
) -> None:
    """Rebuild every learned parameter into the directory OUT, for use as `model.folder`."""
    if not 0.05 <= scale <= 100:
        raise click.UsageError(f"--scale must be from 0.05 to 100, not {scale:g}")

    from rangegate.daemon.system.model_files import FETCH_COMMAND, load_network
    from rangegate.lab.simulator import load_heads
    from rangegate.lab.training.pipeline import train_model
    from rangegate.lab.training.portraits import read_portrait_collections
    from rangegate.matcher.comparators.embedding_model import EmbeddingModel

    embedding_model = load_network(EmbeddingModel, context.config) if portrait_directory else None
    if portrait_directory and not embedding_model:
        raise click.UsageError(f"--portraits needs the face network; run `{FETCH_COMMAND}`")
    try:
        head_models = [load_heads(path) for path in (None, *head_model_paths)]
        embedding_calibration_data = (
            (embedding_model, read_portrait_collections(portrait_directory))
            if embedding_model and portrait_directory
            else None
        )
    except ValueError as error:
        raise click.UsageError(escape_unprintable(str(error))) from error
    train_model(output_directory, head_models, seed, scale, embedding_calibration_data)
    if not embedding_calibration_data:
        print_line("without --portraits, the face network's calibration is the shipped one")
    print_line(f"wrote the model to {escape_unprintable(str(output_directory))}")


COMMANDS = (simulate_dataset, train_parameters)
