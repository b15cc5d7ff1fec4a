import os
import resource
import shutil
import signal

import numpy as np
import pytest

from official.utils import InputError
from official.utils.errors import StorageError
from official.utils.training.weights import checkpoints
from tests import toy
from tests.helpers import fingerprint

DATA = "data-00000-of-00001"


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated data": lambda prefix: truncate(prefix.with_suffix(f".{DATA}")),
    "flipped bit in data": lambda prefix: flip_a_bit(prefix.with_suffix(f".{DATA}")),
    "missing data": lambda prefix: prefix.with_suffix(f".{DATA}").unlink(),
    "truncated index": lambda prefix: truncate(prefix.with_suffix(".index")),
    "flipped bit in index": lambda prefix: flip_a_bit(prefix.with_suffix(".index")),
    "empty index": lambda prefix: prefix.with_suffix(".index").write_bytes(b""),
    "missing index": lambda prefix: prefix.with_suffix(".index").unlink(),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An estimator whose folder each test rewinds to step 4, and its digest at step 6."""
    root = tmp_path_factory.mktemp("checkpoints")
    estimator = toy.estimator(root / "run", save_checkpoints_steps=2, dropout=0.2, adam=True)
    estimator.train(toy.train_input, max_steps=4)
    shutil.copytree(root / "run", root / "at_step_4")
    return estimator, root, estimator.train(toy.train_input, max_steps=6).state.weights_sha256()


@pytest.fixture
def folder(trained):
    root = trained[1]
    shutil.rmtree(root / "run")
    return shutil.copytree(root / "at_step_4", root / "run") / "checkpoints"


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_ends_the_same(trained, folder, log, kind):
    estimator, _, digest = trained
    DAMAGE[kind](folder / "ckpt-4")
    assert estimator.evaluate(toy.eval_input)["global_step"] == 2
    assert not list(folder.glob("damaged-*"))
    assert estimator.train(toy.train_input, max_steps=6).state.weights_sha256() == digest
    assert "ckpt-4 cannot be read" in log.text and "falling back to step 2" in log.text
    assert list(folder.glob("damaged-ckpt-4.*"))


def test_an_empty_state_file_loses_nothing(trained, folder):
    (folder / "checkpoint").write_text("")
    assert trained[0].evaluate(toy.eval_input)["global_step"] == 4


def test_only_damaged_checkpoints_is_an_error_that_changes_nothing(trained, folder):
    for step in (2, 4):
        DAMAGE["truncated data"](folder / f"ckpt-{step}")
    before = fingerprint(folder)
    with pytest.raises(InputError, match="no older one that is whole"):
        trained[0].train(toy.train_input, max_steps=6)
    assert fingerprint(folder) == before


def test_what_a_kill_leaves_of_a_save_is_ignored_and_cleared(trained, folder, log):
    leftover = folder / f"ckpt-5.{DATA}.tempstate123"
    leftover.write_bytes(b"half")
    assert trained[0].train(toy.train_input, max_steps=6).state.weights_sha256() == trained[2]
    assert not leftover.exists() and "falling back" not in log.text


def test_a_kill_in_the_very_first_save_starts_afresh(tmp_path):
    (tmp_path / f"ckpt-2.{DATA}").write_bytes(b"data without an index")
    assert checkpoints.Checkpoints(str(tmp_path)).newest() is None


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, in_background):
    options = {"keep_checkpoint_max": 1, "use_async_checkpointing": in_background, "classes": 5000}
    estimator = toy.estimator(tmp_path, save_summary_steps=0, **options)
    estimator.train(toy.train_input, steps=1)
    before = fingerprint(tmp_path / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="cannot write .*ckpt-2"):
            estimator.train(toy.train_input, steps=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert fingerprint(tmp_path / "checkpoints") == before


def test_tensors_that_wait_to_be_saved_keep_their_values_while_training_goes_on(tmp_path):
    estimator = toy.estimator(tmp_path).train(toy.train_input, steps=1)
    waiting, copies = estimator.state.tensors(), estimator.state.snapshot()
    later = estimator.train(toy.train_input, steps=2).state.snapshot()
    np.testing.assert_equal({name: np.asarray(each) for name, each in waiting.items()}, copies)
    assert any(not np.array_equal(later[k], copies[k]) for k in copies if k.startswith("networks/"))


def test_a_checkpoint_is_found_by_any_of_its_names(folder):
    prefix = str(folder / "ckpt-4")
    for name in (folder.parent, folder, prefix, f"{prefix}.index", f"{prefix}.{DATA}"):
        assert checkpoints.locate(str(name)) == prefix
    assert np.array_equal(checkpoints.read(prefix)["global_step"], 4)


def test_a_path_that_tensorflow_would_take_for_a_pattern_is_refused(tmp_path):
    with pytest.raises(InputError, match="path with"):
        toy.estimator(tmp_path / "run[1]")
