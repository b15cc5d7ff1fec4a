"""Measures the image defaults whose effect takes minutes to show.

    python -m benchmarks.image_defaults WHAT --data_dir DATA [--seeds 0 1 2]

DATA holds cifar10/, mnist/ and imagenette/. WHAT is one of:

  statistics  ResNet-20's accuracy on 2,000 test images in its first five epochs, beside that with
              batch statistics that are pooled here over 3,840 other training images.
  digits      Every layer of timm's ResNet-18, trained on 500 digits, of which 100 are held out.
  strips      `--fine_tune` on images of 3 to 1, with a photo at the left, the middle or the right.
  dinov2      `--fine_tune` of DINOv2 on 500 of CIFAR-10's images.
"""

import argparse
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.resnet import cifar10_main, imagenet_main
from official.utils import Estimator, InputContext, predict
from official.utils.data.datasets import cifar10
from official.utils.training.inspection.layer_calls import tapped

RESNET_18 = "timm/resnet18.a1_in1k"


def pool_statistics(network: keras.Model, batches: tf.data.Dataset) -> None:
    """Sets each batch norm's statistics to those of all that it is given in training mode."""
    norms = [each for each in network.layers if isinstance(each, keras.layers.BatchNormalization)]

    @tf.function(autograph=False)
    def moments(images: tf.Tensor) -> list[Any]:
        with tapped(norms) as calls:
            network(images, training=True)
        given = {id(call.layer): call.inputs for call in calls}
        return [tf.nn.moments(given[id(each)], [0, 1, 2]) for each in norms]

    found = [moments(images) for images, _ in batches]
    for layer, own in zip(norms, zip(*found, strict=True), strict=True):
        means, variances = np.array(own).transpose(1, 0, 2)
        layer.moving_mean.assign(means.mean(0))
        layer.moving_variance.assign(variances.mean(0) + means.var(0))


def statistics(data_dir: Path, seed: int, root: Path) -> Iterable[str]:
    given = {"resnet_size": 20, "seed": seed}
    estimator = Estimator(cifar10_main.model_fn, root, params=given)
    batches = partial(cifar10_main.input_fn, data_dir=data_dir / "cifar10", params=estimator.params)
    test = batches(False, batch_size=100).take(20)
    others = batches(True, batch_size=128, context=InputContext(seed + 1, 0, 0, 1)).take(30)
    steps = estimator.params.steps_per_epoch
    for epoch in range(1, 6):
        estimator.train(partial(batches, True, batch_size=128), steps=steps)
        ours = estimator.evaluate(lambda: test)["accuracy"]
        pool_statistics(network := estimator.networks["resnet"], others)
        pooled = np.mean([np.argmax(network(images), 1) == labels for images, labels in test])
        yield f"epoch {epoch}: {ours:.1%}, and with pooled statistics {pooled:.1%}"


def scored(root: Path, images: Any, labels: Any, trained: int, **given: Any) -> Iterable[str]:
    """Gives a run the first `trained` images in class folders, and scores it on the others."""
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        folder = root / ("data" if number < trained else "unseen") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    given |= {"data_dir": root / "data", "model_dir": root / "run"}
    held_out = imagenet_main.recipe.run(given)["metrics"]["accuracy"]
    rows = predict(root / "run", root / "unseen")
    right = np.mean([row["label"] == Path(row["input"]).parent.name for row in rows])
    yield f"{held_out:.1%} on held-out images, and {right:.1%} on {len(rows)} unseen ones"


def digits(data_dir: Path, seed: int, root: Path) -> Iterable[str]:
    pixels = np.fromfile(data_dir / "mnist/t10k-images-idx3-ubyte", np.uint8)[16:]
    labels = np.fromfile(data_dir / "mnist/t10k-labels-idx1-ubyte", np.uint8)[8:]
    chosen = np.random.default_rng(seed).permutation(len(labels))[:1500]
    given = {"optimizer": "adamw", "learn_rate": 1e-3, "lr_schedule": "cosine", "train_epochs": 5}
    given |= {"pmcp": RESNET_18, "image_size": 64, "mirror": False, "crop_area": (0.8, 1)}
    return scored(root, pixels.reshape(-1, 28, 28)[chosen], labels[chosen], 500, seed=seed, **given)


def strips(data_dir: Path, seed: int, root: Path) -> Iterable[str]:
    random = np.random.default_rng(seed)
    paths = random.permutation(sorted(map(str, data_dir.glob("imagenette/val/*/*"))))[:250]
    photos = [Image.open(path).convert("RGB").resize((128, 128)) for path in paths]
    images = np.full((len(paths), 128, 3, 128, 3), 128, np.uint8)
    images[np.arange(len(paths)), :, np.arange(len(paths)) % 3] = np.array(photos)
    labels = [Path(path).parent.name for path in paths]
    given = {"pmcp": RESNET_18, "fine_tune": True, "seed": seed}
    return scored(root, images.reshape(-1, 128, 384, 3), labels, 200, **given)


def dinov2(data_dir: Path, seed: int, root: Path) -> Iterable[str]:
    split = cifar10.load(data_dir / "cifar10").test
    chosen = np.random.default_rng(seed).permutation(len(split))[:800]
    images, labels = (np.asarray(each)[chosen] for each in (split.images, split.labels))
    given = {"pmcp": "facebook/dinov2-small", "fine_tune": True, "seed": seed}
    return scored(root, images, labels, 500, **given)


def main() -> None:
    measures = {each.__name__: each for each in (statistics, digits, strips, dinov2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            for line in measures[options.what](options.data_dir, seed, Path(scratch)):
                print(f"{options.what}, seed {seed}: {line}", flush=True)


if __name__ == "__main__":
    main()
