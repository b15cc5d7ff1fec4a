"""Compares pretrained image models here and in their own library, timm or transformers.

    python -m benchmarks.hub_parity --images FOLDER [MODEL ...]

Both get the same tensors, which the library's own preprocessing makes of eight of the images. That
preprocessing is also compared with ours. A model without a head is compared by its features, and a
ViT also at another size. It needs the `compare` extra.
"""

import argparse
from typing import Any

import numpy as np
import torch
from PIL import Image

from official.models.resnet import HEAD
from official.resnet import imagenet_main
from official.resnet.classifier import hub
from official.utils.data.datasets import folders
from official.utils.training.inspection.layer_calls import tapped

TOLERANCE, OTHER_SIZE = 1e-4, 100


def theirs(
    name: str, images: list[Image.Image], size: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The preprocessed images, with their channels first, and the logits or the features."""
    if name.startswith("timm/"):
        import timm

        model: Any = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        batch = torch.stack(list(map(transform, images)))
        return batch, model(batch)
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    batch = processor(images, return_tensors="pt")["pixel_values"]
    batch = batch[..., :size, :size]
    if not hub.label_names(name):
        return batch, transformers.AutoModel.from_pretrained(name)(batch).pooler_output
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return batch, model(batch, **({"interpolate_pos_encoding": True} if size else {})).logits


def compare(name: str, images: list[Image.Image]) -> float:
    """Prints the differences, and returns the largest in an output."""
    batch, expected = (each.numpy() for each in theirs(name, images, None))
    batch, model_fn = batch.transpose(0, 2, 3, 1), imagenet_main.imagenet_model_fn
    labels = hub.label_names(name)
    given = {"pmcp": name, "eval_only": bool(labels), "label_names": labels or ("a", "b")}
    params = model_fn.resolve(given)
    network = model_fn(batch[:1], None, "infer", params).networks["resnet"]

    def outputs(batch: np.ndarray) -> np.ndarray:
        with tapped([network.get_layer(HEAD)]) as calls:
            logits = network(batch)
        return np.asarray(logits if labels else calls[-1].inputs)

    difference = np.abs(outputs(batch) - expected).max()
    view = params.classifier.preprocessing()
    ours = np.stack([view.centre(np.asarray(image)) for image in images])
    levels = np.abs(ours - batch) * params.pixel_std
    print(
        f"{name}: outputs of up to {np.abs(expected).max():.1f} differ by {difference:.1e}; pixels "
        f"by {levels.mean():.2f} of 255 on average, and {levels.max():.0f} at most"
    )
    if params.network == "vit":
        batch, expected = (each.numpy() for each in theirs(name, images, OTHER_SIZE))
        resized = np.abs(outputs(batch.transpose(0, 2, 3, 1)) - expected).max()
        print(f"{name}: at {OTHER_SIZE} pixels, outputs differ by {resized:.1e}")
        difference = max(difference, resized)
    return float(difference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", required=True, help="A folder with photos.")
    parser.add_argument("models", nargs="*", default=hub.TESTED)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    paths = folders.images_in(options.images)
    images = [Image.open(path).convert("RGB") for path in paths[:: max(1, len(paths) // 8)][:8]]
    images[0] = images[0].resize((401, 263))  # so that one is not square
    if not max(compare(name, images) for name in options.models) < TOLERANCE:
        raise SystemExit(f"That is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
