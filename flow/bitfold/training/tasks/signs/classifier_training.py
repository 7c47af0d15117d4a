"""The sign thesis's networks, as a recipe configures them."""

import numpy as np
from torch import nn

from bitfold.networks.signs import initialize_thesis_weights, sign_network
from bitfold.training.images import Splits
from bitfold.training.tasks.signs.recipes import WindowRecipe


def build_window_network(data: Splits, recipe: WindowRecipe) -> nn.Module:
    network = sign_network(
        recipe.precision,
        len(data.classes),
        recipe.network,
        normalisation=recipe.normalisation,
        mean=data.training.images.mean(axis=(0, 2, 3), dtype=np.float64).tolist(),
        keep=(1, recipe.keep_conv2, recipe.keep_affine),
    )
    if recipe.initialisation == "thesis":
        initialize_thesis_weights(network)
    return network
