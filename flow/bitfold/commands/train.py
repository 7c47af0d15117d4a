"""`bitfold train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[Path | None, Option(help="A directory of images for each class, or the data of the recipe's task.")]
Gtsrb = Annotated[Path | None, Option(help="The directory into which the GTSRB archives were unpacked.")]
Gtsdb = Annotated[Path | None, Option(help="The directory into which FullIJCNN2013.zip was unpacked.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of the recipe. Repeatable.")
]


def train(
    recipe: Annotated[
        str | None, Argument(help="A bundled recipe's name, or a JSON file.", show_default="signs; with --data, images")
    ] = None,
    data: Data = None,
    gtsrb: Gtsrb = None,
    gtsdb: Gtsdb = None,
    belgiumts: Annotated[
        Path | None, Option(help="Adds the signs of BelgiumTSC_Training.zip, unpacked in this directory.")
    ] = None,
    run_dir: Annotated[
        Path | None, Option(help="Where the checkpoint, model and metrics go.", show_default="runs/NETWORK")
    ] = None,
    weight_bits: Annotated[int | None, Option(help="1 to 8, or 32 for float.")] = None,
    activation_bits: Annotated[int | None, Option(help="1 to 8, or 32 for float.")] = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: Annotated[float | None, Option(help="The peak of the schedule.")] = None,
    seed: int | None = None,
    teacher: Annotated[Path | None, Option(help="The directory of a run to distil from.")] = None,
    start_from: Annotated[
        Path | None,
        Option(help="The weights to start from: a bundled model's name, an exported model, or a run's directory."),
    ] = None,
    size: Annotated[
        str | None, Option(help="The size that images are resized to: one side, or HEIGHTxWIDTH.", show_default="32")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Train a network, export it to QONNX and test that file. Run it again to resume.

    The options override the recipe's keys.
    """
    # PyTorch maps each large tensor afresh. With huge pages, that takes far fewer page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from bitfold.training.tasks import load_stages

    directories = {"data": data, "gtsrb": gtsrb, "gtsdb": gtsdb, "belgiumts": belgiumts}
    source_runs = {"teacher": teacher, "start_from": start_from}
    bit_widths = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    hyperparameters = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "seed": seed}
    options = directories | source_runs | bit_widths | hyperparameters | {"size": size}
    stages = load_stages(recipe or ("images" if data else "signs"), options, assignments or ())

    from bitfold.training.run_directory import RunDirectory
    from bitfold.training.stage_runner import train_stages

    directory = RunDirectory(run_dir or Path("runs", stages[-1].recipe.name))
    with directory.acquire_lock():
        resumes_default = not (recipe or data or assignments) and directory.checkpoint_path.exists()
        if resumes_default and directory.read_checkpoint().settings["optimizer"] == "adam":
            stages = load_stages("signs_adam", options)  # the run was started with version 0.1's default
        train_stages(stages, directory)
