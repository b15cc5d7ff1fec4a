"""Object storage, for which TensorFlow's ram:// stands in, and the one reader of text."""

import gzip
import hashlib
import threading
from unittest import mock

import pytest
import tensorflow as tf

from official.utils import InputError, files
from official.utils.data import identity
from official.utils.data.datasets import folders, image_paths
from official.utils.data.text import text_files
from official.utils.training.step.train_step import TrainStep
from tests import toy

OUTPUTS = ("model_dir", "export_dir", "mlperf_log", "benchmark_log_dir")


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_unknown_scheme_is_refused_before_the_first_step(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.object(TrainStep, "run", side_effect=AssertionError),
        pytest.raises(InputError, match="s3://bucket/a.*cannot open s3:// paths. Mount"),
    ):
        toy.recipe.run({"model_dir": tmp_path / "run", name: "s3://bucket/a"})


def test_an_unknown_scheme_is_refused_in_an_input():
    for read in (files.read_text, folders.read_split, lambda path: files.expand([path])):
        with pytest.raises(InputError, match="cannot open hdfs:// paths"):
            read("hdfs://cluster/a")


@pytest.fixture
def images(tmp_path):
    """The same sixteen images in a remote and in a local folder."""
    roots = [f"ram://{tmp_path.name}", str(tmp_path)]
    for number in range(16):
        content = tf.io.encode_png(tf.fill([4, 4, 3], tf.constant(number, tf.uint8))).numpy()
        for root in roots:
            files.write_with_folders(f"{root}/{'ab'[number // 8]}/{number:02}.png", content)
    return roots


def all_at_once(function):
    """Blocks each call about an image until sixteen are under way."""
    barrier = threading.Barrier(16, timeout=30)

    def waiting(path):
        if path.endswith(".png"):
            barrier.wait()
        return function(path)

    return waiting


def test_remote_images_are_asked_about_together_and_keep_their_fingerprint(images):
    remote, local = images
    with mock.patch.object(files, "version_of", all_at_once(files.version_of)):
        split = folders.read_split(remote)
    paths = folders.images_in(remote)
    serial = "".join(ascii((path, files.version_of(path))) for path in paths)
    assert identity.files_key(paths) == hashlib.sha256(serial.encode()).hexdigest()
    checked = [each.checked(skip_unreadable=False) for each in (split, folders.read_split(local))]
    assert checked[0].identify().digest == checked[1].identify().digest


def test_a_remote_tables_images_are_looked_for_together(images):
    names = [path.removeprefix(f"{images[0]}/") for path in folders.images_in(images[0])]
    with mock.patch.object(files, "exists", all_at_once(files.exists)):
        found = image_paths.locate(f"{images[0]}/train.csv", names, None)
    assert found == {name: f"{images[0]}/{name}" for name in names} and len(found) == 16


def test_text_that_must_be_utf_8_has_no_size_limit_and_its_faults_have_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 4)
    content = "\ufeffa\r\né\rc\n".encode()
    (tmp_path / "a.gz").write_bytes(gzip.compress(content))
    lines = text_files.lines(f"{tmp_path}/a.gz", is_utf_8=True)
    assert list(lines) == [(1, "a"), (2, "é"), (3, "c")]
    (path := tmp_path / "a").write_bytes(content)
    assert files.read_text(str(path)) == "a\né\nc\n"
    path.write_bytes(b"line\n" * 5000 + b"caf\xe9\n")
    for read in (files.read_text, lambda path: list(text_files.lines(path, is_utf_8=True))):
        with pytest.raises(InputError, match="line 5001: not UTF-8"):
            read(str(path))
