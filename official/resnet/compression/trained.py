"""Rebuilds the ResNet of a trained run, for the command that prunes it."""

from typing import Any

import numpy as np

from official.models.resnet import ResNet
from official.resnet import cifar10_main, imagenet_main
from official.resnet.classifier import pretrained
from official.resnet.compression import sources
from official.utils import InputError, Recipe
from official.utils.training.weights.checkpoints import Values

_RECIPES: dict[str, Recipe[Any]] = {
    main.recipe.module: main.recipe for main in (cifar10_main, imagenet_main)
}


class TrainedResNet:
    """A run of either main, with the recipe that made it and the settings of its network."""

    def __init__(self, run_dir: str) -> None:
        self.run = sources.open_resnet(run_dir, "RUN_DIR", _RECIPES)
        self.recipe = _RECIPES[str(self.run.record.recipe)]
        self.classifier = pretrained.network_of(self.run, self.recipe.settings())

    def network(self, weights: Values | None = None) -> ResNet:
        """The network in float32 and with channels last. By default it has the run's weights."""
        weights = weights or sources.float_weights(self.run)
        network = ResNet(self.classifier.architecture, num_classes=len(self.classifier.label_names))
        for each in network.weights:
            if np.shape(weights.get(each.path, ())) != each.shape:
                raise InputError(f"{self.run.path}: its weights and settings differ on {each.path}")
        network.set_weights([weights[each.path] for each in network.weights])
        return network
