"""Compares our ResNet's logits with those of transformers, on the same weights and tensors.

    python -m benchmarks.hub_parity [microsoft/resnet-50]

It needs the `compare` extra.
"""

import argparse
import tempfile

import numpy as np

from official.resnet import hub, imagenet_main
from official.utils import Estimator, WarmStart

TOLERANCE = 1e-3


def main() -> None:
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50")
    name = parser.parse_args().model
    params = hub.settings_of(name)
    params["label_names"] = hub.label_names(name)
    size = params["image_size"]
    images = np.random.default_rng(0).normal(size=(8, size, size, 3)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        weights = WarmStart(name, reset_head=False, read=lambda: hub.weights(name))
        estimator = Estimator(imagenet_main.imagenet_model_fn, folder, None, params, weights)
        estimator.initialize()
    ours = estimator.networks["resnet"](images).numpy()
    model = transformers.ResNetForImageClassification.from_pretrained(name, use_safetensors=True)
    with torch.no_grad():
        theirs = model.eval()(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.numpy()
    difference = np.abs(ours - theirs).max()
    print(f"Largest difference: {difference:.1e}, on logits of up to {np.abs(theirs).max():.1f}")
    if not difference < TOLERANCE:
        raise SystemExit(f"That is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
