"""The same photo in two files: one side of a hold-out has both, and a ready-made split is told."""

import json
import shutil

import numpy as np
import pytest

from official.resnet import imagenet_main
from official.resnet.imagenet import loading
from official.utils.data import holdout
from official.utils.data.overlap import Overlap
from official.utils.run.records.run_folder import RunFolder
from tests.images import picture, sideways, write_folders
from tests.official.resnet.test_own_data import load, settings_for


@pytest.fixture
def twins(tmp_path):
    """Each photo is there twice, with other metadata."""
    for colour in ("blue", "red"):
        (folder := tmp_path / "photos" / colour).mkdir(parents=True)
        for number in range(10):
            pixels = np.asarray(picture(colour, 8 + number, 8))
            for orientation in (1, 6):
                content = sideways(pixels, orientation, "PNG")
                (folder / f"{number}-{orientation}.png").write_bytes(content)
    return tmp_path / "photos"


def photos_of(split):
    return {split.describe(number).rpartition("-")[0] for number in split.numbers}


def test_a_photo_stays_on_one_side_whatever_its_metadata(twins):
    data = load(twins)
    assert len({*data.train.hashes, *data.validation.hashes}) == 40 and len(data.validation) == 8
    assert not photos_of(data.train) & photos_of(data.validation)


def test_a_recorded_hold_out_is_kept_even_where_it_parts_twins(twins, tmp_path):
    whole, is_held_out = load(twins, eval_only=True).validation, np.arange(40) % 10 == 0
    record = holdout.Division.of(whole.hashes, is_held_out, holdout.Sides()).to_files()
    (run := tmp_path / "run").mkdir()
    params = imagenet_main.plan(settings_for(twins)).params
    RunFolder(str(run)).bind(imagenet_main.recipe.module, params, "images", record)
    RunFolder(str(run)).checkpoints.save(1, {"weight": np.zeros(1)})
    assert (
        loading.load(settings_for(twins).settled(pretrained_model_checkpoint_path=str(run))).files
        == record
    )

    shutil.copytree(twins, tmp_path / "split/train")
    shutil.copytree(twins, tmp_path / "split/dev")
    for data_dir in (twins, tmp_path / "split"):
        resumed = imagenet_main.plan(settings_for(data_dir, model_dir=run))
        assert resumed.files == record and resumed.overlap.count == 4
        assert resumed.eval_data.digest == whole.part(is_held_out).identify().digest


def test_a_new_copy_joins_a_twin_that_was_trained_on_before_one_that_was_held_out():
    earlier = holdout.Sides(trained=np.array([7]), held_out=np.array([5, 6]))
    keys, looks = np.array([[1, 5, 7, 2, 6, 4, 3], [0, 0, 0, 1, 1, 2, 2]])
    assert holdout.leaders(keys, looks, earlier).tolist() == [7, 5, 7, 6, 6, 3, 3]


def test_the_pooled_f1_of_label_sets_follows_the_examples_numbers():
    records = {
        "label": [[1, 1], [1, 0], [0, 1]],
        "guess": [[1, 0], [0, 1], [0, 1]],
        "example": [0, 2, 1],
    }
    records = {name: np.array(rows) for name, rows in records.items()}
    found = Overlap(np.array([False, False, True])).score_without("f1", records, {}, None)
    assert found == {"f1_without_overlap": pytest.approx(0.8)}
    assert not Overlap(np.ones(3, bool)).score_without("f1", records, {}, None)


@pytest.mark.slow
def test_repeats_in_val_are_counted_and_the_score_is_given_without_them(
    tmp_path, log, one_block, no_export
):
    data = write_folders(tmp_path / "data", val=3)
    for colour in ("green", "red"):
        picture(colour, 33).save(data / "val" / colour / "new.jpg")
    given = {"data_dir": data, "model_dir": tmp_path / "run", "image_size": 32, "resnet_size": 18}
    imagenet_main.recipe.run(given | {"batch_size": 4, "train_steps": 1})
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["overlap_examples"] == 6 and "6 of the 8 evaluation examples" in log.text
    assert "accuracy_without_overlap" in log.text
    for path in [*data.glob("val/*/?.jpg")]:
        path.unlink()
    shutil.rmtree(data / "train")
    alone = imagenet_main.recipe.run(given | {"eval_only": True})["metrics"]
    assert result["metrics"]["accuracy_without_overlap"] == alone["accuracy"]
