"""Tables of images in the layouts that people have."""

import itertools
import os
import unicodedata

import pytest

from official.utils import InputError
from official.utils.data.datasets import sources
from official.utils.data.datasets.image_lists import Columns
from tests.images import picture
from tests.official.resnet.test_own_data import load

NFD = unicodedata.normalize("NFD", "é")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(table, names, paths, header="image,label"):
    for path in (table, *paths):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        open(path, "w").close()
    with open(table, "w") as file:
        file.write("\n".join([header, *(f"{name},c{n}" for n, name in enumerate(names))]))


def found(data_dir, is_training=True, **columns):
    split = sources.open_split(data_dir, None, is_training, Columns(**columns))
    return [split.describe(number) for number in split.numbers]


@pytest.mark.parametrize(
    ("table", "name", "path", "other"),
    [
        ("train.csv", "#.jpg", "train_images/#.jpg", "test_images/#.jpg"),
        ("labels.csv", "#", "train/#.jpg", "test/#.jpg"),
        ("train.csv", "#", "train/train/#.jpg", "test/test/#.jpg"),
        ("train_v2.csv", "#", "train-jpg/#.jpg", "test-jpg/#.jpg"),
        ("train/metadata.csv", "#.png", "train/#.png", "test/#.png"),
        ("train/metadata.csv", "images/#.png", "train/images/#.png", "test/#.png"),
        ("train.csv", "#", "part_#/#.JPG", "part_#/#.png"),
        ("train.csv", "#.v2", "a/b/#.v2.webp", "a/#.v2.txt"),
        ("train.csv", "#.jpg", "images/#.JPG", "masks/#.jpg"),
        ("train.csv", "é/é#.jpg", f"{NFD}/{NFD}#.jpg", "e/é#.jpg"),
        ("train.csv", f"{NFD}#", "photos/é#.jpg", "e#.jpg"),
        ("train.csv", "d/photos/#.jpg", "photos/#.jpg", "masks/#.jpg"),
        ("train.csv", r"C:\Users\me\pets\c#\1.jpg", "all/c#/1.jpg", "1.jpg"),
    ],
)
def test_images_are_found_from_the_table_and_from_its_folder(table, name, path, other):
    names, paths, others = (
        [t.replace("#", n) for n in "01"] for t in (name, f"d/{path}", f"d/{other}")
    )
    write(f"d/{table}", names, paths + others)
    assert found("d") == found(f"d/{table}") == paths


def test_paths_may_start_at_the_working_directory():
    write("lists/a.csv", paths := ["photos/0.jpg", "photos/1.jpg"], paths)
    assert found("lists/a.csv") == paths


def test_image_dir_settles_an_ambiguity_and_the_error_names_it():
    write("train.csv", "01", ["large/0.jpg", "large/1.jpg", "small/0.jpg", "small/1.jpg"])
    with pytest.raises(InputError, match="'0' may be large/0.jpg or small/0.jpg.*--image_dir"):
        found("train.csv")
    assert found("train.csv", image_dir="small") == ["small/0.jpg", "small/1.jpg"]
    with pytest.raises(InputError, match="line 2: there is no image '0' .*--image_dir"):
        found("train.csv", image_dir="elsewhere")


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["cat/0.jpg", "cat/1.jpg"], ["d/all/cat/0.jpg", "d/all/dog/1.jpg"]),
        (["C:/cat/0.jpg", "C:/cat/1.jpg"], ["d/cat/0.jpg", "d/dog/1.jpg"]),
        (
            ["0.jpg", "1.jpg"],
            ["d/train_images/0.jpg", "d/test_images/0.jpg", "d/test_images/1.jpg"],
        ),
    ],
)
def test_a_missing_image_is_not_taken_from_another_folder(names, paths):
    write("d/train.csv", names, paths)
    first, second = found("d")
    assert first == paths[0] and not os.path.exists(second)


def test_each_split_may_hold_its_own_table():
    for split in ("train", "test"):
        write(f"d/{split}/metadata.csv", ["0.png"], [f"d/{split}/0.png"], "file_name,label")
    assert found("d", is_training=False) == ["d/test/0.png"]
    write("d/test/metadata.csv", ["0.png"], [], "file_name,width")
    with pytest.raises(InputError, match="has no validation data"):
        found("d", is_training=False)


def test_class_folders_come_before_a_table_beside_them_unless_a_column_is_named():
    write("d/metadata.csv", ["b/1.jpg", "a/0.jpg"], ["d/a/0.jpg", "d/b/1.jpg"])
    assert found("d") == found("d", label_column="label")[::-1] == ["d/a/0.jpg", "d/b/1.jpg"]


def test_labels_joined_by_spaces_are_a_list_and_the_run_says_what_it_understood(tmp_path, log):
    words = ["clear", "primary", "road", "water"]
    sets = [each for size in (1, 2, 3) for each in itertools.combinations(words, size)] * 2
    (tmp_path / "train-jpg").mkdir()
    for number in range(len(sets)):
        picture("red", 8 + number, 8).save(f"train-jpg/train_{number}.jpg")
    rows = [f"train_{number},{' '.join(each)}" for number, each in enumerate(sets)]
    (tmp_path / "train_v2.csv").write_text("\n".join(["Planet", "image_name,tags", *rows]))
    with pytest.raises(InputError, match="is a list of labels; give --multi_label"):
        load(tmp_path)
    assert len(load(tmp_path, multi_label=False).label_names) == len(sets) // 2
    train = load(tmp_path, multi_label=True).train
    assert train.class_ids == tuple(words)
    for number in train.numbers:
        own = sets[int(train.describe(number).rpartition("_")[2].removesuffix(".jpg"))]
        assert train.read(number).label.numpy().tolist() == [word in own for word in words]
    assert "image from the column 'image_name', label from the column 'tags'" in log.text
    assert "Example: " in log.text
