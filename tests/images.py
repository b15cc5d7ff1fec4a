"""Image folders for tests. Each class has a colour, so a label can be read off the pixels."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


def picture(colour, width=48, height=40):
    noise = np.random.default_rng(width).integers(-15, 15, size=(height, width, 3))
    return Image.fromarray((np.array(COLOURS[colour]) + noise).astype(np.uint8))


def write_folders(root, train=6, val=2):
    """Validation lacks the first class, as real validation sets may."""
    for split, count, colours in (("train", train, COLOURS), ("val", val, list(COLOURS)[1:])):
        for colour in colours:
            (root / split / colour).mkdir(parents=True)
            for number in range(count):
                picture(colour, 40 + 7 * number).save(root / split / colour / f"{number}.jpg")
    return root


def colours_of(images):
    """The label that each image of a batch should have."""
    return (2 - np.mean(images, axis=(1, 2)).argmax(axis=1)).tolist()
