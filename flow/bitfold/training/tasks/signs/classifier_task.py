"""The task `signs`: traffic signs in 10, 2 or 43 classes."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bitfold.runtime.errors import BitfoldError
from bitfold.training.evaluate import evaluate_classifier
from bitfold.training.leakage import exclude_seen_images
from bitfold.training.model import Model
from bitfold.training.sign_data import LABEL_SETS
from bitfold.training.tasks.signs.recipes import SignsRecipe
from bitfold.training.tasks.signs.splits import load_sign_data, load_test_set

if TYPE_CHECKING:
    from bitfold.training.run_directory import Run

Recipe = SignsRecipe


def train(recipe: Recipe, run: Run) -> None:
    from bitfold.training.augment import AUGMENTATIONS  # these import PyTorch
    from bitfold.training.classification import train_classifier
    from bitfold.training.tasks.signs.classifier_training import build_window_network

    labels = LABEL_SETS[recipe.classes]
    if recipe.belgiumts and not labels.has_background:
        raise BitfoldError("The 43 classes are GTSRB's own. Omit --belgiumts, or train 10 or 2 classes.")
    gtsrb_root = recipe.get_directory("gtsrb")
    gtsdb_root = recipe.get_directory("gtsdb") if labels.has_background else None
    belgiumts_root = recipe.belgiumts and recipe.get_directory("belgiumts")
    data = run.load_data(partial(load_sign_data, gtsrb_root, gtsdb_root, labels, belgiumts_root), recipe)
    train_classifier(partial(build_window_network, data), data, AUGMENTATIONS[recipe.augmentation], recipe, run)


def evaluate(recipe: Recipe, model: Model, output_directory: Path) -> None:
    """Evaluate on the label set that has as many classes as the model has scores."""
    gtsrb_root, gtsdb_root = recipe.get_directory("gtsrb"), recipe.gtsdb and recipe.get_directory("gtsdb")
    with model.open(None) as engine:
        class_count = engine.outputs[0].shape[0]
        if class_count not in LABEL_SETS:
            raise BitfoldError(
                f"The model has {class_count} classes, and the signs have 10, 2 or 43. Give its own --data."
            )
        labels = LABEL_SETS[class_count]
        if labels.has_background and not gtsdb_root:
            print("Without --gtsdb, the test set has no background.")
        test = exclude_seen_images(load_test_set(gtsrb_root, gtsdb_root, labels), model)
        evaluate_classifier(model, engine, test.take_evenly(recipe.limit), labels.classes, output_directory)
