"""Recipe files, and the options that override them."""

import json

import pytest

from bitfold.runtime.errors import BitfoldError
from bitfold.training.tasks import BUNDLED_RECIPES, load_recipe


def load_recipe_text(text, directory, *assignments, **options):
    (directory / "mine.json").write_text(text, encoding="utf-8")
    return load_recipe(str(directory / "mine.json"), options, assignments)[1]


@pytest.mark.parametrize("name", BUNDLED_RECIPES)
def test_bundled_recipes_are_valid(name):
    assert load_recipe(name, {})[1].task == json.loads(BUNDLED_RECIPES[name].read_text())["task"]


def test_recipe_file_accepts_other_spellings(tmp_path):
    text = '\ufeff{"Task": "Signs", "learning-rate": "1e-2", "schedule": "One Cycle", "gtsrb": "sets/a", "seed": null}'
    recipe = load_recipe_text(text, tmp_path)
    assert (recipe.task, recipe.learning_rate, recipe.schedule, recipe.seed) == ("signs", 0.01, "one_cycle", 0)
    assert recipe.gtsrb == tmp_path / "sets/a"


def test_the_command_line_overrides_the_file(tmp_path):
    text = '{"task": "signs", "epochs": 3, "seed": 4, "patience": 2, "batch_size": 9}'
    recipe = load_recipe_text(
        text, tmp_path, "seed=7", "patience=null", "fresh_layers=conv1, conv2a", epochs=5, batch_size=None
    )
    assert (recipe.epochs, recipe.seed, recipe.patience, recipe.batch_size) == (5, 7, None, 9)
    assert recipe.fresh_layers == ("conv1", "conv2a")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epoch": 3}, "mine.json: the key 'epoch' is unknown.*Did you mean 'epochs'"),
        ({"epochs": True}, "the key 'epochs' is True"),
        ({"epochs": 2.5}, "the key 'epochs' is 2.5"),
        ({"task": "sign"}, "the task 'sign' is unknown. Did you mean 'signs'"),
        ({"task": None}, "the key 'task' is missing"),
        ({"network": "60"}, "Did you mean '60k'"),
        ({"optimizer": "adamw"}, "'adam', 'rmsprop'"),
        ({"classes": 11}, "Give 10, 2 or 43"),
        ({"weight_bits": 16}, "1 to 8 bits, or 32"),
        ({"weight_bits": 4, "normalisation": "shift"}, "weights of 4 bits need"),
        ({"optimizer": "muon", "weight_decay": 0.1}, "Remove 'schedule' or 'weight_decay'"),
        ({"batch-size": 4, "batch_size": 8}, "'batch_size' is given twice"),
    ],
)
def test_a_bad_key_is_named(keys, message, tmp_path):
    with pytest.raises(BitfoldError, match=message):
        load_recipe_text(json.dumps({"task": "signs"} | keys), tmp_path)


@pytest.mark.parametrize(
    ("name", "assignment", "message"),
    [
        ("sings_thesis", "seed=1", "Did you mean 'signs_thesis'"),
        ("signs", "seed", "Give KEY=VALUE"),
        ("signs", "netwrok=40k", "--set netwrok is unknown.*'network'"),
    ],
)
def test_a_bad_argument_is_named(name, assignment, message):
    with pytest.raises(BitfoldError, match=message):
        load_recipe(name, {}, [assignment])
