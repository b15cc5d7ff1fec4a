"""Image folders for tests. Each class has a colour, so a label can be read off the pixels."""

import io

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


def file_of(image, kind, **options):
    """The bytes of an image or an array, saved in one of Pillow's formats."""
    image, content = (
        Image.fromarray(image) if isinstance(image, np.ndarray) else image,
        io.BytesIO(),
    )
    image.save(content, kind, **options)
    return content.getvalue()


def sideways(upright, orientation, kind="JPEG", endian=">", **options):
    """A file whose stored pixels a viewer turns into `upright`, as a phone writes it."""
    turn = Image.Transpose
    undo = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    undo += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    image, exif = Image.fromarray(upright), Image.Exif()
    exif.endian, exif[0x10F], exif[0x112] = endian, "A maker", orientation
    stored = image.transpose(undo[orientation - 2]) if orientation > 1 else image
    return file_of(stored, kind, exif=exif.tobytes(), **options)
