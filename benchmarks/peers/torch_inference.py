"""The peers of benchmarks.inference: timm, transformers and sentence-transformers, on a CPU."""

import argparse
import json
import os
from typing import Any

from benchmarks.answers import EMBEDDER, IMAGE_MODEL, SENTENCE, SENTENCES, TEXT_MODEL, median_ms


def image_model() -> tuple[Any, Any]:
    import timm

    model = timm.create_model(IMAGE_MODEL.removeprefix("timm/"), pretrained=True).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def photos(path: str) -> object:
    """The class of each photo. A folder is read as timm's own script does, by worker processes."""
    import timm
    import torch
    from PIL import Image

    model, transform = image_model()
    model = model.to(memory_format=torch.channels_last)
    if os.path.isdir(path):
        data = timm.data.ImageDataset(path, transform=transform)
        data.reader.samples.sort()  # into our order; timm's own goes by the numbers in a name
        batches = (x for x, _ in torch.utils.data.DataLoader(data, 16, num_workers=1))
    else:
        batches = (transform(Image.open(each).convert("RGB"))[None] for each in [path])
    with torch.inference_mode():
        logits = (model(each.contiguous(memory_format=torch.channels_last)) for each in batches)
        return [number for each in logits for number in each.softmax(1).argmax(1).tolist()]


def loaded(path: str) -> object:
    import torch
    import transformers
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    model, transform = image_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    reader = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL).eval()

    def image_ms(layout: Any) -> float:
        model.to(memory_format=layout)
        return median_ms(
            lambda: model(transform(Image.open(path).convert("RGB"))[None]).softmax(1).max(1)
        )

    def text() -> Any:
        return reader(**tokenizer(SENTENCE, return_tensors="pt")).logits.softmax(1).max(1)

    with torch.inference_mode():
        return {
            "image": min(map(image_ms, (torch.contiguous_format, torch.channels_last))),
            "text": median_ms(text),
            "embeddings": SentenceTransformer(EMBEDDER, device="cpu").encode(SENTENCES).tolist(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["photos", "loaded"])
    parser.add_argument("path")
    options = parser.parse_args()
    print(json.dumps(globals()[options.job](options.path)))
