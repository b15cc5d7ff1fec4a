"""Decode, random crop, bilinear resize, flip and mean subtraction, in a PyTorch DataLoader."""

import math
import os
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from benchmarks.peers import common

SIZE = 224
MEAN_ROW = np.tile(np.array([123.68, 116.78, 103.94], np.float32), SIZE)


def random_window(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(100):
        area, ratio = width * height * random.uniform(0.05, 1), random.uniform(0.75, 1.33)
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


class Images(data.Dataset):
    def __init__(self, folder: Path) -> None:
        classes = sorted(path for path in folder.iterdir() if path.is_dir())
        self.items = [(path, n) for n, each in enumerate(classes) for path in each.iterdir()]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.items[index]
        image = Image.open(path).convert("RGB")
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, random_window(*image.size))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        rows = np.asarray(image).reshape(SIZE, -1) - MEAN_ROW
        return torch.from_numpy(rows.reshape(SIZE, SIZE, 3)), label


def main() -> None:
    options = common.parser().parse_args()
    images = Images(options.data_dir / "train")
    endless = data.RandomSampler(images, num_samples=10**9)
    workers = os.cpu_count() or 1
    batches = iter(
        data.DataLoader(images, options.batch_size, sampler=endless, num_workers=workers)
    )
    common.time_steps(options, lambda: next(batches))


if __name__ == "__main__":
    main()
