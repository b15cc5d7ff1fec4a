"""Fine-tunes a timm model on a list of images, until its accuracy on another reaches a target.

With --probe it fits scikit-learn's logistic regression to the features instead, and trains nothing.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import timm
import torch
from PIL import Image


def batches(rows: list[Any], transform: Callable[..., Any], *, shuffle: bool) -> Any:
    def load(some: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path, _ in some])
        labels = torch.tensor([label for _, label in some])
        return images.contiguous(memory_format=torch.channels_last), labels

    return torch.utils.data.DataLoader(rows, 32, shuffle, collate_fn=load, num_workers=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("lists", help="A JSON file with the paths and labels of both splits.")
    parser.add_argument("--target", type=float, required=True)
    parser.add_argument("--probe", action="store_true")
    options = parser.parse_args()
    with open(options.lists) as file:
        train, validation = json.load(file)
    torch.manual_seed(0)
    classes = 0 if options.probe else 1 + max(label for _, label in train)
    model: Any = timm.create_model(f"hf_hub:{options.model}", pretrained=True, num_classes=classes)
    model, config = (
        model.to(memory_format=torch.channels_last),
        timm.data.resolve_model_data_config(model),
    )

    def outputs(rows: list[Any]) -> list[torch.Tensor]:
        with torch.inference_mode():
            loader = batches(rows, timm.data.create_transform(**config), shuffle=False)
            pairs = [(model.eval()(images), labels) for images, labels in loader]
        return [torch.cat(each) for each in zip(*pairs, strict=True)]

    if options.probe:
        from sklearn.linear_model import LogisticRegression

        print(LogisticRegression(max_iter=1000).fit(*outputs(train)).score(*outputs(validation)))
        return
    head = list(model.get_classifier().parameters())
    body = [each for each in model.parameters() if all(each is not own for own in head)]
    optimizer = torch.optim.AdamW(
        [{"params": body}, {"params": head, "lr": 1e-2}], 1e-4, fused=True
    )
    augment = timm.data.create_transform(**config, is_training=True, scale=(0.5, 1), color_jitter=0)
    for _ in range(3):
        for images, labels in batches(train, augment, shuffle=True):
            torch.nn.functional.cross_entropy(model.train()(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        logits, labels = outputs(validation)
        if (accuracy := float((logits.argmax(1) == labels).float().mean())) >= options.target:
            break
    print(accuracy)


if __name__ == "__main__":
    main()
