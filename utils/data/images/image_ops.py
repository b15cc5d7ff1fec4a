"""Decodes image files with TensorFlow's ops alone, so that a SavedModel can hold the decoder."""

import tensorflow as tf

from official.utils.data.images import pictures

JPEG_METHOD = "INTEGER_ACCURATE"
"""The DCT method that Pillow uses. TensorFlow's default is less exact, and hardly faster."""

_ORIENTATION_TAG, _LONG_TYPE = 0x112, 4
_MAX_EXIF_BYTES = 2**16


def decode(content: tf.Tensor, bit_depth: int = pictures.FULL_DEPTH) -> tf.Tensor:
    """Decodes JPEG, PNG, GIF, BMP or WebP to upright uint8 RGB, with transparency over white."""

    def jpeg() -> tuple[tf.Tensor, tf.Tensor]:
        return decode_jpeg(content), _jpeg_exif(content)

    pixels, exif = tf.cond(tf.io.is_jpeg(content), jpeg, lambda: _decode_other(content, bit_depth))
    return upright(pixels, _orientation_in(exif))


def jpeg_shape(content: tf.Tensor) -> tf.Tensor:
    """Returns the height, width and channels in the header. It fails if the image is too large."""
    shape = tf.image.extract_jpeg_shape(content)
    with tf.control_dependencies([_require_limits(shape[:2])]):
        return tf.identity(shape)


def decode_jpeg(content: tf.Tensor) -> tf.Tensor:
    """Decodes to uint8 RGB, without applying the EXIF orientation."""
    with tf.control_dependencies([jpeg_shape(content)]):
        return tf.io.decode_jpeg(content, channels=3, dct_method=JPEG_METHOD)


def jpeg_orientation(content: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF orientation, from 1 to 8."""
    return _orientation_in(_jpeg_exif(content))


def upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Rotates and mirrors an RGB image as its EXIF orientation says."""

    def turned() -> tf.Tensor:
        mirrored_axes = tf.gather([[0, 0], [0, 1], [1, 1], [1, 0]], (orientation - 1) % 4)
        swapped = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
        return tf.reverse(swapped, tf.where(mirrored_axes)[:, 0])

    return tf.ensure_shape(tf.cond(orientation > 1, turned, lambda: pixels), [None, None, 3])


def _require_limits(sides: tf.Tensor) -> tf.Operation:
    sides = tf.cast(sides, tf.float64)
    is_small = tf.reduce_prod(sides) <= pictures.MAX_PIXELS
    is_not_thin = tf.reduce_max(sides) <= pictures.MAX_ASPECT_RATIO * tf.reduce_min(sides)
    return tf.debugging.Assert(is_small & is_not_thin, [pictures.LIMITS])


def _decode_other(content: tf.Tensor, bit_depth: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the pixels, and bytes that start with the EXIF data if the file has any."""
    header = _bytes_of(content, 32)

    def uint(*places: int) -> tf.Tensor:
        """Reads these bytes of the header as one number, least significant first."""
        return tf.reduce_sum(tf.gather(header, places) * [256**n for n in range(len(places))])

    def after(pattern: str) -> tf.Tensor:
        return tf.strings.regex_replace(content, rf"\A\C*?{pattern}(?:Exif\x00\x00)?", "")

    def in_8_bits() -> tf.Tensor:
        return tf.io.decode_png(content, channels=4)

    def scaled_from_16_bits() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(content, 4, tf.uint16), tf.int32)
        return tf.saturate_cast(values // [*[2 ** (bit_depth - 8)] * 3, 256], tf.uint8)

    def png() -> tuple[tf.Tensor, tf.Tensor]:
        sides = tf.stack([uint(19, 18, 17, 16), uint(23, 22, 21, 20)])
        with tf.control_dependencies([_require_limits(sides)]):
            is_scaled = (header[24] == 16) & (bit_depth < 16)
            rgba = tf.cond(is_scaled, scaled_from_16_bits, in_8_bits)
        # The alpha that TensorFlow adds to a file of under 8 bits is not 255.
        before_data = tf.strings.regex_replace(content, r"IDAT\C*", "")
        has_alpha = (header[25] >= 4) | tf.strings.regex_full_match(before_data, r"\C*tRNS\C*")
        pixels = tf.cond(has_alpha, lambda: _over_white(rgba), lambda: rgba[..., :3])
        return pixels, after("eXIf")

    def webp() -> tuple[tf.Tensor, tf.Tensor]:
        kind, bits = header[15], uint(21, 22, 23, 24)
        lossless = tf.stack([bits, bits // 2**14]) % 2**14 + 1
        extended = tf.stack([uint(24, 25, 26), uint(27, 28, 29)]) + 1
        lossy = tf.stack([uint(26, 27), uint(28, 29)]) % 2**14
        sides = tf.where(kind == ord("L"), lossless, tf.where(kind == ord("X"), extended, lossy))
        with tf.control_dependencies([_require_limits(sides)]):
            pixels = tf.io.decode_image(content, expand_animations=False)
        missing = 4 - tf.shape(pixels)[2]
        pixels = tf.pad(pixels, [[0, 0], [0, 0], [0, missing]], constant_values=255)
        return _over_white(pixels), after(r"EXIF\C{4}")

    def gif_or_bmp() -> tuple[tf.Tensor, tf.Tensor]:
        is_bmp = header[0] == ord("B")
        signed = tf.cast(tf.stack([uint(18, 19, 20, 21), uint(22, 23, 24, 25)]), tf.int32)
        of_gif = tf.cast(tf.stack([uint(6, 7), uint(8, 9)]), tf.int32)
        sides = tf.where(is_bmp | (header[0] == ord("G")), tf.where(is_bmp, signed, of_gif), 1)
        with tf.control_dependencies([_require_limits(tf.abs(sides))]):
            pixels = tf.io.decode_image(content, channels=3, expand_animations=False)

        def coloured() -> tf.Tensor:
            """Looks the colours up, since TensorFlow returns a BMP's palette indices."""
            table = _bytes_of(tf.strings.substr(content, 14 + uint(14, 15), 1024), 1024)
            palette = tf.cast(tf.reshape(table, [256, 4])[:, 2::-1], tf.uint8)
            return tf.gather(palette, tf.cast(pixels[..., 0], tf.int32))

        return tf.cond(is_bmp & (header[28] == 8), coloured, lambda: pixels), tf.constant("")

    return tf.cond(header[0] == 0x89, png, lambda: tf.cond(header[0] == ord("R"), webp, gif_or_bmp))


def _over_white(rgba: tf.Tensor) -> tf.Tensor:
    darkness, alpha = 255 - tf.cast(rgba[..., :3], tf.int32), tf.cast(rgba[..., 3:], tf.int32)
    return tf.cast(255 - (darkness * alpha + 127) // 255, tf.uint8)


def _bytes_of(content: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the first `count` bytes as int64, with zeros past the end."""
    return tf.cast(tf.io.decode_raw(content, tf.uint8, fixed_length=count), tf.int64)


def _jpeg_exif(content: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF data from the metadata segments at the start of a JPEG file, if any."""
    size = tf.strings.length(content)

    def start_of(at: tf.Tensor) -> tf.Tensor:
        """A segment's marker, its length and its name."""
        return tf.strings.substr(content, at, 10)

    def is_exif(start: tf.Tensor) -> tf.Tensor:
        return tf.strings.regex_full_match(start, r"\C{4}Exif\x00\x00")

    def is_other_metadata(at: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        marker = tf.io.decode_raw(start, tf.uint16, little_endian=False, fixed_length=2)
        return (tf.cast(marker, tf.int32)[0] >= 0xFFE0) & ~is_exif(start)

    def skip(at: tf.Tensor, start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        words = tf.io.decode_raw(start, tf.uint16, little_endian=False, fixed_length=4)
        marker, length = tf.unstack(tf.cast(words, tf.int32), 2)
        at = tf.minimum(at + tf.where(marker == 0xFFFF, 1, 2 + length), size)  # FF may be padding
        return at, start_of(at)

    at, start = tf.while_loop(is_other_metadata, skip, (tf.constant(2), start_of(2)))
    exif_bytes = tf.where(is_exif(start), _MAX_EXIF_BYTES, 0)
    return tf.strings.substr(content, tf.minimum(at + 10, size), exif_bytes)


def _orientation_in(exif: tf.Tensor) -> tf.Tensor:
    """Returns the orientation in EXIF's first directory, or 1. The second is the thumbnail's."""
    order = tf.strings.substr(exif, 0, 4)
    is_big_endian = order == b"MM\0*"

    def look_up() -> tf.Tensor:
        data = tf.io.decode_raw(exif, tf.uint8)
        last = tf.size(data, tf.int64) - 1

        def number(at: tf.Tensor, count: int) -> tf.Tensor:
            places = tf.minimum(at[..., None] + list(range(count)), last)
            weights = [256**n for n in range(count)]
            weights = tf.cast(tf.where(is_big_endian, weights[::-1], weights), tf.int64)
            return tf.reduce_sum(tf.cast(tf.gather(data, places), tf.int64) * weights, axis=-1)

        directory = number(tf.constant(4, tf.int64), 4)
        entries = directory + 2 + 12 * tf.range(number(directory, 2))
        is_long = number(entries + 2, 2) == _LONG_TYPE
        values = tf.where(is_long, number(entries + 8, 4), number(entries + 8, 2))
        is_it = (number(entries, 2) == _ORIENTATION_TAG) & (values <= 8)
        return tf.cast(tf.maximum(tf.reduce_max(tf.where(is_it, values, 1)), 1), tf.int32)

    return tf.cond(is_big_endian | (order == b"II*\0"), look_up, lambda: tf.constant(1))
