"""Every reader of image files gives what a viewer shows, or says why it cannot."""

import struct
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.gan import real_images
from official.gan.dcgan_main import DcganSettings
from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils import InputError
from official.utils.data.datasets import folders
from official.utils.data.images import decoding, encoded, pictures, transforms
from official.utils.loaded.opening import load
from tests.images import file_of, picture, sideways

CORNERS = np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [0, 0, 0]]])
UPRIGHT = CORNERS.repeat(16, axis=0).repeat(32, axis=1)
EXACT = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
EXACT |= {kind: {"quality": 100, "subsampling": "4:4:4"} for kind in ("AVIF", "HEIF")}
FILE = tf.TensorSpec([], tf.string)
RAW = Preprocessing(32, 1.0, mean=(0.0, 0.0, 0.0))
in_training = tf.function(decoding.as_viewed, [FILE], autograph=False)
in_export = tf.function(lambda file: transforms.decode_image(file, 3), [FILE], autograph=False)


def shows(content, expected, *, exported=True, atol=0):
    for decode in (in_training, in_export) if exported else (in_training,):
        found = decode(content).numpy().astype(int)
        np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=atol)


def png(width, height, depth=8, colour=0, rows=b""):
    """Written by hand, for what Pillow cannot write or would take long to."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def checked(root, skip=False, **contents):
    for name, content in contents.items():
        (root / name).mkdir(exist_ok=True)
        (root / name / "0.jpg").write_bytes(content)
    return folders.read_split(str(root)).checked(skip_unreadable=skip)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_exif_orientation_comes_out_upright(kind):
    if kind == "HEIF" and "HEIC" not in pictures.readable_formats():
        pytest.skip("needs the heic extra")
    is_exported = kind in ("JPEG", "PNG", "WEBP")
    for orientation in range(1, 9):
        for endian in "<>" if is_exported else ">":
            content = sideways(UPRIGHT, orientation, kind, endian, **EXACT.get(kind, {}))
            shows(content, UPRIGHT, exported=is_exported, atol=4 * (kind in EXACT))


def test_exif_after_other_segments_counts_and_damaged_exif_does_not():
    plain = file_of(UPRIGHT, "JPEG", **EXACT["JPEG"])
    turned = sideways(UPRIGHT, 6, **EXACT["JPEG"])

    def segment(marker, body):
        return bytes([255, marker]) + struct.pack(">H", len(body) + 2) + body

    shows(turned[:2] + segment(0xE2, bytes(65000)) * 2 + b"\xff" + turned[2:], UPRIGHT, atol=4)
    shows(plain[:2] + segment(0xED, turned) + plain[2:], UPRIGHT, atol=4)  # a thumbnail
    start, entry = b"Exif\0\0MM\0*\0\0\0\x08", b"\0\1\x01\x12\0\3\0\0\0\1\0%c\0\0"
    of_thumbnail = start + b"\0\0\0\0\0\x0e" + entry % 6
    for exif in (start[:6], start[:10] + b"\xff" * 9, start + entry % 9, of_thumbnail):
        shows(plain[:2] + segment(0xE1, exif) + plain[2:], UPRIGHT, atol=4)


def test_jpegs_do_not_go_through_pillow_and_plain_ones_keep_their_pixels(monkeypatch):
    monkeypatch.setattr(pictures, "read", None)
    content = file_of(picture("red"), "JPEG")
    before = tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")
    shows(content, before)
    assert decoding.is_plain(tf.constant(content))
    assert in_training(sideways(UPRIGHT, 8)).shape == UPRIGHT.shape


def test_transparency_is_over_white():
    rgba = np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0], [9, 200, 9, 0], [0, 100, 255, 128]]])
    seen = [[[0] * 3, [255] * 3, [255] * 3, [127, 177, 255]]]
    for kind in ("PNG", "WEBP", "TIFF"):
        shows(file_of(rgba, kind, **EXACT.get(kind, {})), seen, exported=kind != "TIFF")
    shows(file_of(rgba[..., [0, 3]], "PNG"), np.array([[[0], [255], [255], [127]]]))
    indexed = Image.fromarray(np.uint8([[0, 1]]))
    indexed.putpalette([200, 0, 0, 0, 0, 0])
    for kind in ("PNG", "GIF"):
        content = file_of(indexed, kind, transparency=1)
        shows(content, [[[200, 0, 0], [255] * 3]], exported=kind == "PNG")
    keyed = file_of(np.uint8([[[0] * 3, [7] * 3]]), "PNG", transparency=(0, 0, 0))
    shows(keyed, [[[255] * 3, [7] * 3]])


@pytest.mark.parametrize("kind", ["BMP", "PNG", "GIF", "TIFF"])
def test_a_palette_gives_its_colours(kind):
    shows(file_of(Image.fromarray(UPRIGHT).quantize(4), kind), UPRIGHT, exported=kind != "TIFF")
    bits = file_of(np.array([[True, False]]), kind)
    shows(bits, np.array([[[255], [0]]]), exported=kind in ("PNG", "GIF"))


def test_16_bits_are_scaled_and_12_bits_in_them_get_a_warning(tmp_path, log):
    ramp = np.uint16([[0, 0x4040, 0xFFFF]])
    for kind in ("PNG", "TIFF", "PPM"):
        shows(file_of(ramp, kind), np.array([[[0], [64], [255]]]), exported=kind == "PNG")
    dark, colour = file_of(np.uint8([[3]]), "PNG"), png(1, 1, 16, 2, b"\0" + b"\x0f\xff" * 3)
    checked(tmp_path, full=file_of(ramp, "PNG"), night=dark).warn_of_bit_depth()
    assert "16 bits" not in log.text
    dim = {"a": file_of(ramp >> 4, "PNG"), "b": file_of(ramp >> 4, "TIFF"), "c": colour}
    checked(tmp_path, **dim).warn_of_bit_depth()
    assert f"3 of 5 images, such as {tmp_path}/a/0.jpg, have 16 bits but only low" in log.text


def colour_tiff(values, order, compressed):
    """Pillow cannot write 16-bit colour. `values` is one row."""
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: len(values), 257: 1, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 122}
    tags |= {277: 3, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + data


def test_12_bits_give_256_levels_in_grey_and_in_colour():
    ramp = np.arange(0, 4200, 9, dtype=np.uint16)
    grey, colours = ramp[:, None].repeat(3, 1), np.stack([ramp, ramp[::-1], ramp // 2], 1)
    rgba = np.c_[colours, np.full_like(ramp, 0xFFFF)]
    cases = [(file_of(ramp[None], kind), grey) for kind in ("PNG", "TIFF")]
    for kind, row in ((2, colours), (6, rgba)):
        cases += [(png(len(ramp), 1, 16, kind, b"\0" + row.astype(">u2").tobytes()), colours)]
    cases += [(colour_tiff(colours, order, zipped), colours) for order in "<>" for zipped in (0, 1)]
    for content, values in [*cases, (file_of(np.uint8([[3]]), "PNG"), np.full((1, 3), 48))]:
        expected = np.minimum(values >> 4, 255)
        assert np.array_equal(pictures.read(content, 12).pixels[0], expected)
        if pictures.format_of(content) == "PNG":
            assert np.array_equal(transforms.decode_image(tf.constant(content), 3, 12)[0], expected)
    assert "become white" in pictures.depth_fault(pictures.read(cases[2][0]).bits_used, 12)


def test_crops_of_a_sideways_photo_are_upright_and_keep_to_the_stored_box():
    marked = np.zeros((200, 200, 3), np.uint8)
    marked[:10, -20:, 0] = marked[10:20, -20:, 1] = 255  # stored at the top left
    box = tf.constant([[0, 0, 0.1, 0.1]])
    crop = tf.function(lambda file, seed: RAW(encoded.Encoded(file, 0, box), seed), autograph=False)
    for kind in ("JPEG", "PNG"):
        content = tf.constant(sideways(marked, 6, kind, **EXACT.get(kind, {})))
        views = np.array([crop(content, tf.constant([seed, 0])) for seed in range(20)])
        assert (views[:, :12, 20:].max(axis=(1, 2, 3)) > 100).sum() >= 18
        assert views[:, 12:].max() < 50 and views[:, :, :20].max() < 50


def test_the_centre_of_a_thin_image_is_cut_before_it_is_resized(monkeypatch):
    resize = tf.image.resize

    def bounded(images, shape, *method):
        assert np.prod(shape) < 256 * 256 * 25
        return resize(images, shape, *method)

    monkeypatch.setattr(tf.image, "resize", bounded)
    thin = np.zeros((1, 6000, 3), np.uint8)
    thin[:, 2999:3001] = 200
    for image in (thin, thin.transpose(1, 0, 2)):
        assert np.all(Preprocessing(mean=(0.0,) * 3).centre(tf.constant(image)) == 200)
    wide = np.array(picture("red", 800, 40))
    assert np.array_equal(RAW.centre(tf.constant(wide)), resize(wide, (32, 640))[:, 304:336])


def huge_jpeg():
    content = file_of(UPRIGHT, "JPEG")
    at = content.index(b"\xff\xc0") + 5
    return content[:at] + struct.pack(">HH", 9000, 9000) + content[at + 4 :]


def test_the_limits_are_checked_from_the_header():
    thin = Image.new("RGB", (1, 6000))
    contents = [file_of(thin, kind) for kind in ("JPEG", "PNG", "GIF", "BMP", "WEBP")]
    contents += [file_of(thin, "WEBP", lossless=True), sideways(np.array(thin), 3, "WEBP")]
    for content in (*contents, png(15000, 15000), png(9000, 9000), huge_jpeg()):
        assert "may have 80,000,000 pixels, and be 500 times" in pictures.fault_of(content)
        for decode in (in_training, in_export):
            with pytest.raises(tf.errors.InvalidArgumentError, match="Scale it down or crop it"):
                decode(content)


def test_errors_name_the_format_and_the_cure(tmp_path, monkeypatch, request):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    pictures.readable_formats.cache_clear()
    request.addfinalizer(pictures.readable_formats.cache_clear)
    for content, message in (
        (file_of(UPRIGHT, "JPEG2000"), "in the JPEG 2000 format.*Save it as JPEG or PNG"),
        (file_of(UPRIGHT, "EPS"), "in the PostScript format"),
        (file_of(np.float32([[0.5]]), "TIFF"), "floating-point.*8 or 16 unsigned bits"),
        (file_of(picture("red"), "PNG")[:-200], "not a whole PNG image.*Fetch or save it again"),
        (file_of(UPRIGHT, "TGA"), "not a whole JPEG, PNG"),
    ):
        with pytest.raises(InputError, match=message):
            pictures.read(content)
    with pytest.raises(InputError, match="b/0.jpg: a HEIC image, which needs the `heic` extra"):
        checked(tmp_path, a=file_of(UPRIGHT, "PNG"), b=b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def test_a_class_that_skipping_empties_is_named(tmp_path, log):
    assert len(checked(tmp_path, True, cat=file_of(UPRIGHT, "AVIF"), dog=huge_jpeg())) == 1
    assert "dog/0.jpg: a JPEG image of 9000x9000" in log.text
    assert "has no readable image of 1 of the 2 classes: 'dog'" in log.text


def test_a_gan_learns_from_the_viewers_picture(tmp_path):
    square = UPRIGHT[:, 16:48]
    (tmp_path / "a.tif").write_bytes(sideways(square, 6, "TIFF"))
    Image.new("RGBA", (32, 32)).save(tmp_path / "b.png")
    found = real_images.load(DcganSettings(dataset="folder", data_dir=tmp_path, image_size=32))
    assert np.array_equal(found.train, [square, np.full_like(square, 255)])


def export(folder, decode, dtype):
    """A stand-in for an export, which gives back the raw example that it decodes."""
    module, shape = tf.Module(), [None, None, None, 3]
    files, raw = (
        tf.TensorSpec(*each, "input_tensor") for each in (([None], tf.string), (shape, dtype))
    )
    module.files = tf.function(lambda x: {"seen": decode(x[0])[None]}, [files], autograph=False)
    module.predict = tf.function(lambda x: {"seen": x}, [raw], autograph=False)
    signatures = {"predict_bytes": module.files, "features": module.predict}
    tf.saved_model.save(module, str(folder), signatures)
    return load(folder)


def test_predict_shows_an_older_export_the_viewers_picture(tmp_path, log):
    def seen(content):
        (tmp_path / "file").write_bytes(content)
        (row,) = predictor.predict(tmp_path / "file")
        return row.get("error") or np.array(row["seen"])

    predictor = export(tmp_path / "old", lambda file: tf.io.decode_image(file, 3), tf.uint8)
    for kind in ("JPEG", "WEBP", "TIFF", "AVIF"):
        content = sideways(UPRIGHT, 6, kind, **EXACT.get(kind, {}))
        assert np.array_equal(seen(content), in_training(content))
    assert np.all(seen(file_of(Image.new("RGBA", (2, 2)), "PNG")) == 255)
    assert seen(file_of(np.uint16([[4095]]), "PNG")).max() == 15 and "only low values" in log.text
    assert "file: a JPEG image of 9000x9000" in seen(huge_jpeg())
    predictor = export(
        tmp_path / "own", lambda file: tf.io.decode_png(file, 3, tf.uint16), tf.uint16
    )
    assert seen(file_of(np.uint16([[4095]]), "PNG")).max() == 4095


def test_the_exports_decoder_calls_no_python():
    graph = str(in_export.get_concrete_function().graph.as_graph_def())
    assert "DecodeJpeg" in graph and "PyFunc" not in graph
