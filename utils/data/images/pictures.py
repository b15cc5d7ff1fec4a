"""Reads image files with Pillow, and says what is wrong with those that cannot be read."""

import contextlib
import functools
import io
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, features

from official.utils import files
from official.utils.errors import InputError, first_line

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 500
LIMITS = (
    f"An image may have {MAX_PIXELS:,} pixels, and be {MAX_ASPECT_RATIO} times as long as it is "
    "wide. Scale it down or crop it"
)
FULL_DEPTH = 16
"""A `bit_depth` says how many of a 16-bit file's bits its data has, and so which value is white."""

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PPM": rb"P[1-6]\s",
    "AVIF": rb"....ftyp(....){0,6}avi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "Photoshop": rb"8BPS",
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS",
    "SVG": rb".*<svg",
}
# Pillow gets only these. Its other readers are less tried, and one of them runs Ghostscript.
_SAFE = ("JPEG", "PNG", "GIF", "BMP", "WebP", "TIFF", "PPM", "AVIF", "HEIC")
_PNG_DEPTH_AT = 24


class Picture(NamedTuple):
    """A decoded image, in NumPy values or in tensors."""

    pixels: Any
    """uint8 RGB with any transparency shown over white, not yet rotated."""
    orientation: Any
    """The EXIF orientation, from 1 to 8, which says how to rotate and mirror the pixels."""
    bits_used: Any
    """For a file of 16 bits, how many of them its brightest value needs. For any other, 0."""


def depth_fault(bits_used: int, bit_depth: int) -> str | None:
    """Says how a file that uses so many bits is spoilt by reading it at `bit_depth`, if it is."""
    if bits_used > bit_depth:
        return f"values above the {bit_depth} bits that the model reads, which become white"
    if bit_depth == FULL_DEPTH and 0 < bits_used <= 14:
        return (
            "16 bits but only low values. That suggests data of 14 bits or fewer, which looks "
            "nearly black to this model. Multiply the values so that white is 65,535"
        )
    return None


def format_of(content: bytes) -> str | None:
    """Returns the format that a file's first bytes show, whether or not it can be read."""
    start = content[:512]
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start, re.S)), None)


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """Returns the formats that this installation can decode."""
    lacking = set() if features.check("avif") else {"AVIF"}
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        lacking.add("HEIC")
    return tuple(name for name in _SAFE if name not in lacking)


def read(content: bytes, bit_depth: int = FULL_DEPTH) -> Picture:
    """Decodes the first frame. An InputError says what is wrong, without the file's name."""
    name = _readable_format(content)
    try:
        with Image.open(io.BytesIO(content), formats=[name.replace("HEIC", "HEIF")]) as image:
            _require_limits(name, *image.size)
            image.load()
            scaled, bits_used = _in_8_bits(image, content, bit_depth)
            return Picture(_over_white(scaled), _orientation(image), bits_used)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"a {name} image of too many pixels. {LIMITS}") from None
    except Image.UnidentifiedImageError:
        cause = "its header is damaged, or of a rare kind"
    except Exception as error:  # each of Pillow's readers has errors of its own
        cause = first_line(error)
    raise InputError(f"not a whole {name} image ({cause}). Fetch or save it again")


def in_memory(image: Any, bit_depth: int = FULL_DEPTH) -> np.ndarray:
    """The upright RGB pixels of a PIL image, or of a uint8 array with its channels last."""
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        if (
            array.dtype != np.uint8
            or array.shape[2:] not in ((), (1,), (3,), (4,))
            or array.ndim < 2
        ):
            raise InputError(
                "an image is a path, bytes, a PIL image, or a uint8 array of [height, width] or "
                f"[height, width, channels]; got {type(image).__name__} of {array.dtype}, "
                f"{list(array.shape)}"
            )
        image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    _require_limits("PIL", *image.size)
    with files.as_input_error("an image cannot be read", OSError, ValueError, SyntaxError):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # of over 8 bits, which `read` knows how to scale
        image.save(content := io.BytesIO(), "TIFF")
        return read(content.getvalue(), bit_depth).pixels
    return _over_white(image)


def fault_of(content: bytes) -> str:
    """Says why a file failed to decode, and what to do about it."""
    try:
        read(content)
    except InputError as error:
        return str(error)
    return f"not a whole {format_of(content)} image, or one of a rare kind. Save it again"


def _require_limits(kind: str, width: int, height: int) -> None:
    is_thin = max(width, height) > MAX_ASPECT_RATIO * min(width, height)
    if is_thin or not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"a {kind} image of {width}x{height}. {LIMITS}")


def _readable_format(content: bytes) -> str:
    name = format_of(content)
    if name is None:
        *most, last = _SAFE
        raise InputError(f"not a whole {', '.join(most)} or {last} image. Replace it")
    if name in readable_formats():
        return name
    if name == "HEIC":
        raise InputError(
            "a HEIC image, which needs the `heic` extra. Run `pip install pillow-heif`, or save it "
            "as JPEG"
        )
    raise InputError(f"in the {name} format, which cannot be read here. Save it as JPEG or PNG")


def _bits_per_channel(image: Image.Image, content: bytes) -> int:
    """Reads the depth from the file, since Pillow's mode does not show it for colour images."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)))
    if image.format == "PNG":
        return content[_PNG_DEPTH_AT]
    return 16 if image.mode.startswith("I") else 8


def _in_8_bits(image: Image.Image, content: bytes, bit_depth: int) -> tuple[Image.Image, int]:
    """Scales values of over 8 bits down, where Pillow would clip grey. Also gives `bits_used`."""
    bits, is_grey = _bits_per_channel(image, content), image.mode.startswith(("I", "F"))
    if not (is_grey or (bits == FULL_DEPTH and image.mode in ("RGB", "RGBA"))):
        return image, 0
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise InputError(
            f"a {image.format} image of signed, 32-bit or floating-point numbers, which have no "
            "agreed white. Save it with 8 or 16 unsigned bits"
        )
    values = np.asarray(image) if is_grey else _colours_in_16_bits(image, content)
    bits_used = int(values.max()).bit_length() if bits == FULL_DEPTH else 0
    scaled = np.minimum(values >> ((bit_depth if bits_used else bits) - 8), 255).astype(np.uint8)
    if not is_grey:
        coloured = Image.fromarray(np.dstack([scaled, np.asarray(image)[..., 3:]]))
        coloured.info = image.info
        return coloured, bits_used
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0:
        scaled = 255 - scaled  # the file says that zero is white
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled), bits_used


def _colours_in_16_bits(image: Image.Image, content: bytes) -> np.ndarray:
    """Pillow keeps each value's high byte. With the byte order reversed, it keeps the low one."""

    def reverse(layout: Any) -> Any:
        if isinstance(layout, tuple):  # which starts with the name of the layout
            return reverse(layout[0]), *layout[1:]
        return re.sub(r"(RGB[AX]?;16)(\w)", lambda m: m[1] + ("L" if m[2] == "B" else "B"), layout)

    with Image.open(io.BytesIO(content), formats=[str(image.format)]) as again:
        again.tile = [tile._replace(args=reverse(tile.args)) for tile in again.tile]
        return (np.asarray(image, np.uint16) << 8 | np.asarray(again))[..., :3]


def _over_white(image: Image.Image) -> np.ndarray:
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    white, rgba = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(rgba, mask=rgba)
    return np.asarray(white)


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF":  # which Pillow has rotated already
        with contextlib.suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
            if (found := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
                return int(found)
    return 1
