import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest

from official.utils import InputError
from official.utils.data.datasets import array_pickle, cifar10, mnist
from tests.helpers import cifar_batches, write_cifar, write_mnist


def archived(folder, name):
    with tarfile.open(folder.parent / name, "w:gz") as archive:
        archive.add(folder, folder.name)
    shutil.rmtree(folder)
    return folder.parent / name


LAYOUTS = {
    "binary": lambda root: write_cifar(root),
    "its parent": lambda root: write_cifar(root).parent,
    "python": lambda root: write_cifar(root, binary=False),
    "python, protocol 5": lambda root: write_cifar(root, binary=False, protocol=5).parent,
    "keras": lambda root: write_cifar(root / "cifar-10-batches-py-target", binary=False).parents[1],
    "binary archive": lambda root: archived(write_cifar(root), "any name.tgz"),
    "python archive": lambda root: archived(write_cifar(root, binary=False), "x.tar.gz"),
    "an archive's folder": lambda root: (
        archived(write_cifar(root), "cifar-10-binary.tar.gz").parent
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_cifar10_gives_the_same_images(tmp_path, layout):
    data = cifar10.load(LAYOUTS[layout](tmp_path))
    planes, labels = cifar_batches()["test_batch"]
    assert (len(data.train), data.test.labels.tolist()) == (40, labels.tolist())
    assert data.test.images[3, 1, 2].tolist() == planes[3, 34::1024].tolist()
    assert np.array_equal(data.train.images[:, 0, 0, 0], data.train.labels)


def overwrite(path, offset, value):
    content = bytearray(path.read_bytes())
    content[offset] = value
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: os.truncate(path, 5000), "truncated"),
        (lambda path: os.truncate(path, 0), "holds no examples"),
        (lambda path: overwrite(path, 3073, 10), "example 2 has label 10"),
    ],
)
def test_a_bad_cifar10_file_is_named(tmp_path, damage, message):
    damage(write_cifar(tmp_path) / "data_batch_3.bin")
    with pytest.raises(InputError, match=f"data_batch_3.bin: {message}"):
        cifar10.load(tmp_path)


def test_a_cifar10_file_that_is_cut_between_records_is_named(tmp_path):
    (write_cifar(tmp_path) / "data_batch_1.bin").write_bytes(bytes(3073 * 10_000))
    with pytest.raises(InputError, match="data_batch_2.bin: truncated: 8 images"):
        cifar10.load(tmp_path)


def test_a_wrong_place_for_cifar10_is_named(tmp_path):
    with pytest.raises(InputError, match="there is no cifar10 data in"):
        cifar10.load(tmp_path)
    with pytest.raises(InputError, match="absent does not exist"):
        cifar10.load(tmp_path / "absent")
    archive = archived(write_cifar(tmp_path), "cut.tar.gz")
    os.truncate(archive, 100_000)
    with pytest.raises(InputError, match="cut.tar.gz: not a whole"):
        cifar10.load(archive)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for payload in (Trap(), np.array([Trap()], object), np.array([1], object)):
        with pytest.raises(InputError, match="not allowed"):
            array_pickle.load_dict(pickle.dumps({"data": payload}), "batch")
    assert not (tmp_path / "sprung").exists()


def test_a_pickle_from_python_2():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff"
        b"\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftbs."
    )
    assert array_pickle.load_dict(content, "batch")["data"].tolist() == [[7, 255]]


@pytest.mark.parametrize(("inside", "zipped"), [("", False), ("", True), ("MNIST/raw", True)])
def test_mnist_plain_or_gzipped(tmp_path, inside, zipped):
    images, labels = write_mnist(tmp_path / inside, zipped=zipped)
    data = mnist.load(tmp_path)
    assert np.array_equal(data.test.images[..., 0], images)
    assert np.array_equal(data.test.labels, labels) and len(data.train) == 40


@pytest.mark.parametrize(
    ("zipped", "damage", "message"),
    [
        (False, lambda path: path.unlink(), "no such file"),
        (False, lambda path: os.truncate(path, 15), "truncated"),
        (True, lambda path: os.truncate(path, 25), "truncated"),
        (False, lambda path: overwrite(path, 8, 200), "example 1 has label 200"),
        (False, lambda path: overwrite(path, 3, 3), "not an IDX file of labels"),
        (
            False,
            lambda path: shutil.copy(path.with_name("train-labels-idx1-ubyte"), path),
            "40 labels for the 13 images",
        ),
    ],
)
def test_a_bad_mnist_file_is_named(tmp_path, zipped, damage, message):
    write_mnist(tmp_path, zipped=zipped)
    damage(next(tmp_path.glob("t10k-labels*")))
    with pytest.raises(InputError, match=f"t10k-labels-idx1-ubyte(.gz)?: {message}"):
        mnist.load(tmp_path)


def test_the_real_cifar10(real_data):
    data = cifar10.load(real_data("cifar10"))
    assert np.bincount(data.test.labels).tolist() == [1000] * 10
    means = data.train.images.mean(axis=(0, 1, 2))
    assert means == pytest.approx([125.307, 122.950, 113.865], abs=1e-3)


def test_the_real_mnist(real_data):
    data = mnist.load(real_data("mnist"))
    assert (len(data.train), len(data.test)) == (60_000, 10_000)
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
