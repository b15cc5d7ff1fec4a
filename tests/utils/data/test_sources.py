import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils import InputContext, InputError
from official.utils.data.datasets import convert, records, sources, tfds
from official.utils.data.images import labels
from tests.images import COLOURS, colours_of, picture, write_folders

RAW = Preprocessing(32, mean=(0.0, 0.0, 0.0))


@pytest.fixture
def folder(tmp_path):
    return write_folders(tmp_path / "données à moi")


def split(path, is_training=True, dataset=None, skip=False):
    return sources.open_split(str(path), dataset, is_training).checked(skip_unreadable=skip)


def everything(found, is_training=False, **context):
    size = len(found) if not context else 6
    batches = found.batches(is_training, size, RAW, context=InputContext(**context))
    return next(batches.take(1).as_numpy_iterator())


def test_folders_as_people_have_them(folder, log):
    red, image = folder / "train/red", picture("red")
    image.convert("CMYK").save(red / "cmyk.JPG")
    image.convert("RGBA").save(red / "with alpha.PNG")
    image.convert("P").save(red / "palette.gif")
    image.save(red / "really a png.JPEG", "PNG")
    image.save(red / "progressive é.jpeg", progressive=True)
    image.save(red / "web.webp")
    translucent = image.convert("RGBA")
    translucent.putalpha(200)
    translucent.save(red / "alpha.webp")
    image.resize((1, 300)).save(red / "thin.jpg")
    (red / "nested").mkdir()
    image.save(red / "nested/deep.bmp")
    for name in ("red/.DS_Store", "red/._0.jpg", "red/Thumbs.db", "notes.txt", ".cache/x.jpg"):
        (folder / "train" / name).parent.mkdir(exist_ok=True)
        (folder / "train" / name).write_text("no image")
    shutil.copytree(red / "nested", red / ".ipynb_checkpoints")

    found = split(folder)

    assert (found.class_ids, len(found)) == (tuple(COLOURS), 27)
    assert "Ignoring 2 files" in log.text
    for is_training in (False, True):
        images, classes = everything(found, is_training)
        assert images.shape == (27, 32, 32, 3)
        assert colours_of(images) == classes.tolist()


@pytest.mark.parametrize("name", ["grey.jpg", "grey.png", "grey.bmp"])
def test_greyscale_becomes_three_equal_channels(tmp_path, name):
    (tmp_path / "train/grey").mkdir(parents=True)
    Image.new("L", (40, 50), 99).save(tmp_path / "train/grey" / name)
    for is_training in (False, True):
        np.testing.assert_allclose(everything(split(tmp_path), is_training)[0], 99, atol=1)


def test_validation_labels_follow_the_training_classes(folder):
    for parent, form in (("train", "NFC"), ("val", "NFD")):
        (folder / parent / "red").rename(folder / parent / unicodedata.normalize(form, "rosé"))
    train = split(folder)
    validation = labels.with_classes(split(folder, False), train.class_ids, "train")
    assert everything(validation)[1].tolist() == [1, 1, 2, 2]
    shutil.copytree(folder / "val/green", folder / "val/teal")
    with pytest.raises(InputError, match="class 'teal' of .*val is not among the 3 classes"):
        labels.with_classes(split(folder, False), train.class_ids, "train")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("3.jpg", lambda path: os.truncate(path, path.stat().st_size - 150)),
        ("3.jpg", lambda path: path.write_text("<html>")),
        ("3.jpg", lambda path: path.write_bytes(b"")),
        ("scan.tiff", lambda path: path.write_bytes(b"II*\0")),
    ],
)
def test_an_unreadable_image_is_named_or_skipped_and_counted(folder, log, name, damage):
    split(folder)  # what this caches must not hide the damage
    damage(folder / "train/green" / name)
    with pytest.raises(InputError, match=f"green/{name}: not a whole .*--skip_unreadable_images"):
        split(folder)
    kept = split(folder, skip=True)
    assert len(everything(kept)[1]) == len(list(folder.glob("train/*/*"))) - 1
    assert "skipping 1 of" in log.text
    assert log.text.count("Checking") == 2


def test_names_that_are_not_utf_8_are_read(folder):
    red = os.fsencode(folder / "train/red")
    os.rename(red + b"/0.jpg", red + b"/caf\xe9.jpg")
    (folder / "train/green" / os.fsdecode(b"l\xe9eme.txt")).touch()
    os.rename(red, red + b"\xe9")
    found = split(folder)
    assert len(found) == 18 and found.class_ids[2] == "red\\xe9"
    assert found.picture(17)[0].endswith("caf\\xe9.jpg")


def test_unclear_folders_are_named(folder):
    picture("red").save(folder / "train/loose.jpg")
    with pytest.raises(InputError, match="loose.jpg: this image is not in a class's folder"):
        split(folder)
    shutil.copytree(folder / "val", folder / "Validation")
    with pytest.raises(InputError, match="both .* exist"):
        split(folder, False)
    with pytest.raises(InputError, match="has no train data"):
        split(folder / "val/red")


@pytest.fixture
def shards(folder, tmp_path):
    convert.main([str(folder), str(tmp_path / "shards"), "--images_per_shard=5"])
    return tmp_path / "shards"


def test_shards_hold_what_the_folders_did_with_labels_from_one(folder, shards):
    assert len(list(shards.glob("train-0000?-of-00004"))) == 4
    for is_training, count in ((True, 18), (False, 4)):
        found = split(shards, is_training)
        assert (found.class_ids, len(found)) == (("background", *COLOURS), count)
        images, classes = everything(found)
        assert colours_of(images) == (classes - 1).tolist()
    assert np.array_equal(images, everything(split(folder, False))[0])
    convert.convert(str(folder), str(shards))
    assert not list(shards.glob("train-*-of-00004"))
    (shards / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        convert.convert(str(folder), str(shards))


@pytest.mark.slow
def test_shards_resume_and_divide_among_workers_exactly(shards):
    found = split(shards)
    whole = list(found.batches(True, 6, RAW, num_epochs=2).as_numpy_iterator())[4][0]
    halves = [everything(found, True, start_step=4, shard_index=i, num_shards=2)[0] for i in (0, 1)]
    assert np.array_equal(np.concatenate(halves), whole)


def test_damaged_shards_are_named(shards):
    path = shards / "train-00002-of-00004"
    content = bytearray(path.read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="train-00002-of-00004, record 4: not a whole"):
        split(shards)
    path.write_bytes(content[:-1])
    with pytest.raises(InputError, match="train-00002-of-00004: truncated"):
        split(shards)
    path.unlink()
    with pytest.raises(InputError, match="train-00002-of-00004: no such shard"):
        split(shards)


def write_upstream_shard(folder, label, box=()):
    image = np.zeros((200, 200, 3), np.uint8)
    image[:20, :20] = 255
    example = tf.train.Example()
    feature = example.features.feature
    feature[records.IMAGE_KEY].bytes_list.value.append(tf.io.encode_jpeg(image).numpy())
    feature[records.LABEL_KEY].int64_list.value.append(label)
    for key, value in zip(records.BOX_KEYS, box, strict=False):
        feature[key].float_list.value.append(value)
    with tf.io.TFRecordWriter(str(folder / "train-00000-of-00001")) as writer:
        for _ in range(20):
            writer.write(example.SerializeToString())


def test_upstreams_shards_have_1001_classes_and_crops_keep_to_their_boxes(tmp_path):
    def crops_with_the_object(*box):
        write_upstream_shard(tmp_path, 1000, box)
        found = split(tmp_path)
        images, classes = everything(found, True)
        assert (len(found.class_ids), set(classes)) == (1001, {1000})
        return (images.max(axis=(1, 2, 3)) > 100).sum()

    assert crops_with_the_object() < 12
    assert crops_with_the_object(0, 0, 0.1, 0.1) >= 18


@pytest.mark.parametrize("label", [0, 1001])
def test_a_label_out_of_range_is_named(tmp_path, label):
    write_upstream_shard(tmp_path, label)
    with pytest.raises(InputError, match=f"record 1: has label {label}, but labels go from 1"):
        split(tmp_path)


@pytest.mark.slow
def test_any_tfds_set_of_labelled_images(tmp_path):
    library = tfds._tfds()
    features = library.features.FeaturesDict(
        {"image": library.features.Image(), "label": library.features.ClassLabel(names=[*COLOURS])}
    )
    rows = [(n, {"image": np.array(picture(c)), "label": c}) for n, c in enumerate([*COLOURS] * 2)]
    library.dataset_builders.store_as_tfds_dataset(
        "colours", "1.0.0", features, {"train": rows, "test": rows[:4]}, data_dir=tmp_path
    )
    assert len(split(tmp_path, False, "tfds:colours")) == 4
    found = split(tmp_path, True, "tfds:colours:1.0.0")
    images, classes = everything(found)
    assert (found.class_ids, colours_of(images)) == (tuple(COLOURS), classes.tolist())
    library.dataset_builders.store_as_tfds_dataset(
        "one_split", "1.0.0", features, {"train": rows}, data_dir=tmp_path
    )
    parts = [split(tmp_path, each, "tfds:one_split").numbers.tolist() for each in (False, True)]
    assert parts == [[0], [1, 2, 3, 4, 5]]
    with pytest.raises(InputError, match="beans is not prepared"):
        split(tmp_path, True, "tfds:beans")
    with pytest.raises(InputError, match="not a plain TFDS name"):
        split(tmp_path, True, "tfds:huggingface:beans")


def test_a_prepared_dataset_must_have_the_name_and_the_version(tmp_path, log):
    for path in ("flowers/1.0.0", "flowers/1.10.0", "glue/mrpc/2.0.0", "kmnist/3.0.1"):
        name, *config, version = path.split("/")
        info = {"name": name, "version": version} | ({"configName": config[0]} if config else {})
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "dataset_info.json").write_text(json.dumps(info))
    for folder, name, found in (
        ("", "flowers", "flowers/1.10.0"),
        ("flowers", "flowers:1.0.0", "flowers/1.0.0"),
        ("flowers", "flowers:1.0.*", "flowers/1.0.0"),
        ("glue", "glue/mrpc", "glue/mrpc/2.0.0"),
        ("glue/mrpc/2.0.0", "glue:2.0.0", "glue/mrpc/2.0.0"),
        ("kmnist", "mnist", "kmnist/3.0.1"),
    ):
        assert tfds.locate(name, str(tmp_path / folder)) == str(tmp_path / found)
    assert "holds kmnist, which is read in place of mnist" in log.text
    assert tfds.find(str(tmp_path), "mnist") is None
    for name in ("food101", "flowers:2.0.0", "flowers/large"):
        with pytest.raises(InputError, match="holds flowers/1.10.0, not f"):
            tfds.locate(name, str(tmp_path / "flowers"))


def test_a_labels_file_as_people_save_it(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_bytes("n01 tench, Tinca \r\n\r\nhot dog\tsausage\r\n  n03".encode("utf-8-sig"))
    expected = {"n01": "tench, Tinca", "hot dog": "sausage", "n03": "n03"}
    assert labels.read_labels_file(str(path)) == expected
    path.write_bytes("n01 café".encode("utf-16"))
    assert labels.read_labels_file(str(path)) == {"n01": "café"}
    for content, message in (
        (b"a\nb\na x\n", "line 3: class 'a' is listed twice"),
        (b"\n", "lists no classes"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            labels.read_labels_file(str(path))
