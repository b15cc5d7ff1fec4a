"""Data as people have it: one folder, a table, a flat validation folder, and uneven classes."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from official.resnet import imagenet_main
from official.resnet.imagenet import loading
from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils import InputContext, InputError, ModeKeys
from official.utils.data import holdout
from official.utils.data.images import encoded
from official.utils.training.classification import classifier_spec
from tests.images import COLOURS, file_of, picture, write_folders

SIZES = {"blue": 20, "green": 5, "red": 2}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for colour, count in SIZES.items():
        (folder / colour).mkdir()
        for number in range(count):
            picture(colour, 40 + number).save(folder / colour / f"{number}.jpg")
    return folder


def settings_for(data_dir, **more):
    return imagenet_main.recipe.resolve({"data_dir": data_dir, "image_size": 32} | more)


def load(data_dir, **more):
    return loading.load(settings_for(data_dir, **more))


def test_one_folder_is_split_by_class_whatever_the_names(photos, tmp_path):
    data = load(photos)
    assert data.validation.class_counts().tolist() == [4, 1, 1]
    assert data.train.class_counts().tolist() == [16, 4, 1]
    copy = shutil.copytree(photos, tmp_path / "train")
    for path in list(copy.glob("blue/*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    doubled = load(tmp_path)
    assert {*doubled.validation.hashes} == {*data.validation.hashes}
    assert doubled.validation.class_counts().tolist() == [8, 1, 1]
    assert {*load(photos, split_seed=1).validation.hashes} != {*data.validation.hashes}
    assert load(photos, holdout=0.5).validation.class_counts()[0] == 10
    assert len(load(photos, eval_only=True).validation) == 27
    labels = next(iter(imagenet_main.input_fn(False, photos, 9, params={"image_size": 32})))[1]
    assert labels.numpy().tolist() == data.validation.labels.tolist()


@given(st.sets(st.integers(0, 2**60), min_size=4, max_size=60), st.integers(1, 3))
def test_added_examples_move_at_most_as_many_and_none_that_a_run_has_seen(keys, added):
    def divide(keys, earlier):
        is_held_out = holdout.divide(np.array(keys), ["a"] * len(keys), 0.2, 0, earlier)
        sides = holdout.Division.of(np.array(keys), is_held_out, earlier).sides
        return sides, dict.fromkeys(sides.trained, False) | dict.fromkeys(sides.held_out, True)

    keys = sorted(keys)
    (sides, before), (_, afresh) = (divide(k, holdout.Sides()) for k in (keys[added:], keys))
    assert sum(before[key] != afresh[key] for key in before) <= added
    assert before.items() <= divide(keys, sides)[1].items()
    assert abs(sum(afresh.values()) - 0.2 * len(keys)) < 1


@pytest.mark.parametrize("name", ["valid", "Test", "dev", "evaluation"])
def test_other_names_for_the_validation_folder(tmp_path, name):
    (write_folders(tmp_path) / "val").rename(tmp_path / name)
    assert load(tmp_path).validation.origin == str(tmp_path / name)
    with pytest.raises(InputError, match="validation_fraction has no effect"):
        load(tmp_path, holdout=0.5)
    (tmp_path / "train").rename(tmp_path / "Training")
    data = load(tmp_path)
    assert (data.label_names, len(data.train), data.test) == (tuple(COLOURS), 18, None)


def test_a_third_split_is_the_test_split_if_it_has_labels(tmp_path, log):
    shutil.copytree(write_folders(tmp_path) / "train/red", tmp_path / "test/unknown")
    assert load(tmp_path).test is None
    (tmp_path / "test/unknown").rename(tmp_path / "test/red")
    assert load(tmp_path).test.labels.tolist() == [2] * 6
    (tmp_path / "test/red/0.jpg").write_text("damaged")
    assert load(tmp_path).test is None and "the test split is left out" in log.text


def test_splits_of_unlike_names_are_not_taken_for_classes(tmp_path):
    (write_folders(tmp_path) / "train").rename(tmp_path / "train_set")
    (tmp_path / "val").rename(tmp_path / "my_test")
    with pytest.raises(InputError, match="look like splits"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["train", "training", "testing", "local_train"])
def test_a_class_may_be_named_like_a_split(photos, tmp_path, name):
    (shutil.copytree(photos, tmp_path / "vehicles") / "red").rename(tmp_path / "vehicles" / name)
    assert load(tmp_path / "vehicles").label_names == ("blue", "green", name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("LOC_val_solution.csv", "ImageId,PredictionString\r\nb,green 1 2 3 4\r\na,red 1 2 3 4"),
        ("imagenet_2012_validation_synset_labels.txt", "red\ngreen\n\n"),
    ],
)
def test_a_flat_validation_folder_takes_its_classes_from_a_file(photos, tmp_path, name, content):
    shutil.copytree(photos, tmp_path / "train")
    (tmp_path / "val").mkdir()
    for stem, colour in (("a", "red"), ("b", "green")):
        picture(colour).save(tmp_path / f"val/{stem}.JPEG")
    with pytest.raises(InputError, match="Give --validation_labels"):
        load(tmp_path)
    (tmp_path / name).write_text(content)
    found = load(tmp_path).validation
    assert {found.picture(n)[0][-6]: found.labels[n] for n in (0, 1)} == {"a": 2, "b": 1}
    picture("red").save(tmp_path / "val/c.JPEG")
    with pytest.raises(InputError, match="has no line for 1 images|has 2 labels"):
        load(tmp_path, validation_labels=tmp_path / name)


def test_a_table_equals_its_folders_and_may_give_several_labels(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "images")
    rows = [f"{c}\\{n}.jpg;{c}" for c, count in SIZES.items() for n in range(count)]
    (table := tmp_path / "labels.csv").write_text("\ufeffFile Name;Class\r\n" + "\r\n".join(rows))
    assert load(table).train.digest == load(tmp_path).train.digest == load(photos).train.digest
    with pytest.raises(InputError, match="there is no column 'kind'. The columns are: "):
        load(table, label_column="kind")
    table.write_text("\n".join(["path;label", *rows[1:], "blue/0.jpg;red|blue"]))
    with pytest.raises(InputError, match="is a list of labels; give --multi_label"):
        load(table)
    experiment = imagenet_main.plan(settings_for(table, multi_label=True, batch_size=2))
    data = load(table, multi_label=True, label_delimiter="|")
    assert (data.train.class_counts() + data.validation.class_counts()).tolist() == [20, 5, 3]
    assert (data.label_names, experiment.metric) == (tuple(COLOURS), "f1")
    assert experiment.eval_input_fn().element_spec[1].shape[1] == 3


def test_uneven_classes_are_weighted_or_drawn_evenly(photos):
    params = imagenet_main.plan(settings_for(photos, class_balance="weights")).params
    weights = params.images_and_labels.class_weights()
    assert weights == pytest.approx([7 / 16, 7 / 4, 7])
    for mode, expected in ((ModeKeys.TRAIN, [7 / 16, 7]), (ModeKeys.EVAL, [1, 1])):
        spec = classifier_spec(mode, tf.zeros([2, 3]), [0, 2], network="", class_weights=weights)
        np.testing.assert_allclose(spec.terms("")[0] / np.log(3), expected, rtol=1e-6)
    drawing = imagenet_main.plan(settings_for(photos, class_balance="sampling", batch_size=20))
    drawn = [labels for _, labels in drawing.train_input_fn(context=InputContext()).take(15)]
    np.testing.assert_allclose(np.bincount(np.ravel(drawn)), 100, atol=25)


def test_mirroring_and_cropping_can_be_turned_off():
    ramp = np.broadcast_to(np.arange(64, dtype=np.uint8)[None, :, None], (48, 64, 3)).copy()
    example = encoded.Encoded(tf.constant(file_of(ramp, "PNG")), 0, encoded.no_boxes())
    odd, whole = tf.constant([5, 1]), {"crop_area": (1, 1)}
    plain = Preprocessing(32, framing="stretch", mirror=False, **whole)
    np.testing.assert_array_equal(plain(example, odd), plain(example, None))
    mirrored = Preprocessing(32, framing="stretch", **whole)(example, odd)
    np.testing.assert_allclose(mirrored[:, ::-1], plain(example, None), atol=1e-4)
    assert np.ptp(plain(example, None)[0, :, 0]) == pytest.approx(62)
    assert np.ptp(Preprocessing(32, crop_area=(0.05, 0.1))(example, odd)[0, :, 0]) < 22


def test_evaluation_alone_takes_the_same_images_through_the_input_fn(photos):
    params = {"image_size": 32, "eval_only": True}
    ((_, labels),) = imagenet_main.input_fn(False, photos, 99, params=params)
    assert labels.numpy().tolist() == load(photos, eval_only=True).validation.labels.tolist()
