"""No class appears, vanishes or is misnamed without a word."""

import json
import shutil

import pytest

from official.resnet import imagenet_main
from official.resnet.imagenet import loading
from official.resnet.imagenet_main import ImagenetSettings
from official.utils import InputError
from official.utils.data.datasets import convert, folders, sources
from official.utils.data.images import encoded, labels
from tests.helpers import ROOT
from tests.images import picture


def write(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        picture("red").save(root / name / "0.jpg")
    return root


def warnings(log):
    return [record.getMessage() for record in log.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("link", "target"), [("cat/up", ".."), ("cat/here", "."), ("all", "."), ("cat/top", "../..")]
)
def test_a_link_loop_is_named(tmp_path, link, target):
    train = write(tmp_path / "train", "cat", "dog")
    (train / link).symlink_to(target)
    for read in (folders.read_split, folders.read_unlabelled):
        with pytest.raises(InputError, match=f"train/{link}: this link leads back to .* loop"):
            read(str(train))


def test_links_are_followed_but_not_into_another_class(tmp_path):
    train = write(tmp_path, "train/cat", "train/cats", "elsewhere") / "train"
    (train / "dog").symlink_to("../elsewhere")
    assert len(folders.read_split(str(train))) == 3
    (train / "cat/more").symlink_to("../cats")
    with pytest.raises(InputError, match="train/cats and .*cat/more are one folder"):
        folders.read_split(str(train))


def test_a_folder_that_does_not_become_a_class_is_named(tmp_path, log):
    write(tmp_path, "cat", ".22lr", "bare", ".ipynb_checkpoints")
    (tmp_path / "bare/0.jpg").rename(tmp_path / "bare/0")
    (tmp_path / "empty").mkdir()
    (tmp_path / "unmounted").symlink_to("nowhere")
    assert folders.read_split(str(tmp_path)).class_ids == ("cat",)
    expected = (".22lr has images", "'bare' is left out", "'empty' is left out", "unmounted is a")
    assert all(part in line for part, line in zip(expected, warnings(log), strict=True))


def test_folders_that_are_spellings_of_one_class_or_of_none_are_named(tmp_path, log):
    write(tmp_path, "cat", "Cat", "cat ", "cat\u200b", "1", "1.0", "01", "10", "1.5", "NaN", " ")
    folders.read_split(str(tmp_path))
    expected = ("'01', '1', '1.0' are", "'Cat', 'cat', 'cat ', 'cat\\u200b' are", "' '", "'NaN'")
    assert all(part in line for part, line in zip(expected, warnings(log), strict=True))
    with pytest.raises(InputError, match="'Cat' of .*; 'cat' is spelled differently"):
        labels.with_classes(encoded.synthetic(1, ("Cat",)), ["cat"], "train")


@pytest.fixture
def named(tmp_path, monkeypatch):
    """Gives the names that a labels file results in. No image is decoded."""
    monkeypatch.setattr(encoded.EncodedSplit, "checked", lambda split, **_: split)
    write(tmp_path, "train/cat", "train/sea lion", "val/cat")

    def names(text, **settings):
        (tmp_path / "names.txt").write_text(text)
        given = ImagenetSettings(data_dir=tmp_path, labels_file=tmp_path / "names.txt", **settings)
        return loading.load(given).label_names

    return names


def test_a_labels_file_knows_the_folders_that_have_spaces(named, log):
    assert named("sea lion\ncat") == ("cat", "sea lion")
    assert named("sea lion Sea lion\ncat A cat") == ("A cat", "Sea lion")
    assert named('"sea lion"\t"Lion, sea"\t\n\t\t\ncat\tCat\t') == ("Cat", "Lion, sea")
    assert not warnings(log)


def test_a_labels_file_that_does_not_fit_says_how(named, log):
    named("cat Pet\nsea lion\tPet\nfox Fox")
    assert "ignoring the lines of 'fox'" in log.text
    assert "the classes 'cat', 'sea lion' have one name, 'Pet'" in log.text
    with pytest.raises(InputError, match="no line for 'cat', and lists 'cat,Cat'.*after a tab"):
        named("cat,Cat\nsea lion")
    with pytest.raises(InputError, match="'Cat' is spelled differently"):
        named("Cat\nsea lion")
    assert named("cat\nsea otter", use_synthetic_data=True, num_label_classes=2) == ("cat", "otter")
    assert "line 2: taking 'sea' as the id and 'otter' as the name" in log.text
    named("".join(f"n{number}\n" for number in range(1001)), use_synthetic_data=True)
    assert "one line too many, so the first, 'n0', names the background" in log.text


def test_a_list_of_classes_that_contradicts_its_shards_is_refused(tmp_path):
    source, shards = write(tmp_path / "in", 'train/"cat"', "train/sea lion"), tmp_path / "out"
    convert.convert(str(source), str(shards))
    assert sources.open_split(str(shards), None, True).class_ids[1:] == ('"cat"', "sea lion")
    cat, lion = (shards / "classes.tsv").read_text().splitlines(keepends=True)
    for text in ("id\tname\n" + cat + lion, lion + cat, cat, cat + lion.replace("\t", ";")):
        (shards / "classes.tsv").write_text(text)
        with pytest.raises(InputError, match=r"classes.tsv: its class number \d is .* but .* has"):
            sources.open_split(str(shards), None, True)
    shutil.rmtree(shards)
    with pytest.raises(InputError, match="the folder 'dog ' has a space at one end"):
        convert.convert(str(write(source, "train/dog ")), str(shards))
    assert not shards.exists()


def test_pixel_statistics_on_another_scale_are_refused_unless_a_run_has_them(tmp_path):
    resolve = imagenet_main.recipe.resolve
    for given, message in (
        ({"pixel_mean": "0.485,0.456,0.406"}, "that is 123.675,116.28,103.53"),
        ({"pixel_std": "0.229,0.224,0.225"}, "that is 58.395,57.12,57.375"),
        ({"pixel_mean": "-5,900,0"}, "got -5,900,0"),
    ):
        with pytest.raises(InputError, match=f"from 0 to 255.*{message}"):
            resolve(given)
    assert resolve({"pixel_mean": "0,0,0", "pixel_std": "255,255,255"}).pixel_std[0] == 255
    run = shutil.copytree(ROOT / "tests/stored/format_1_imagenet", tmp_path / "run")
    record = json.loads((run / "settings.json").read_text())
    record["settings"]["pixel_std"] = [0.2] * 3
    (run / "settings.json").write_text(json.dumps(record))
    for given in ({}, {"pixel_std": [0.2] * 3}):
        assert resolve(given | {"model_dir": run}).pixel_std == (0.2,) * 3


def test_names_of_several_words_are_not_split_in_silence(tmp_path, log):
    (tmp_path / "names.txt").write_text("sea lion\ntiger cat\n")
    labels.read_labels_file(str(tmp_path / "names.txt"), known=labels.numbered(2))
    assert "taking 'sea' as the id and 'lion' as the name" in log.text
