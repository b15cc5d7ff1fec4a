"""The command with no --data_dir, against a download that is served on loopback."""

import functools
import hashlib
import http.server
import json
import tarfile
import threading
from unittest import mock

import pytest

from official.utils import InputError
from official.utils.data.datasets import cifar10, mnist, tfds
from tests.helpers import cifar_batches, finish, python, write_cifar

# Run by Python before the command: it changes where TFDS looks for CIFAR-10, and nothing else.
REDIRECT = """
from official import _quiet_import
import pathlib
from tensorflow_datasets.image_classification.cifar import Cifar10

original = Cifar10._cifar_info.fget
Cifar10._cifar_info = property(lambda self: original(self)._replace(url={url!r}))
Cifar10._checksums_path = pathlib.Path({checksums!r})
"""


@pytest.fixture
def server(tmp_path):
    """The address of `tmp_path`, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", asked
        httpd.shutdown()


@pytest.mark.slow
def test_the_literal_command_downloads_trains_and_exports(tmp_path, server):
    address, asked = server
    archive = tmp_path / "cifar-10-binary.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(write_cifar(tmp_path), "cifar-10-batches-bin")
    url, content = f"{address}/{archive.name}", archive.read_bytes()
    (tmp_path / "sums").mkdir()
    line = f"{url}\t{len(content)}\t{hashlib.sha256(content).hexdigest()}\t{archive.name}\n"
    (tmp_path / "sums/loopback.txt").write_text(line)
    redirect = REDIRECT.format(url=url, checksums=str(tmp_path / "sums/loopback.txt"))
    (tmp_path / "sitecustomize.py").write_text(redirect)
    env = {"PYTHONPATH": f"{tmp_path}:.", "TFDS_DATA_DIR": str(tmp_path / "tfds"), "no_proxy": "*"}
    flags = ["--md", tmp_path / "run", "--rs=8", "--bs=8", "--mts=2"]

    _, err = finish(python("-m", "official.resnet.cifar10_main", "--num_gpus", 2, *flags, env=env))

    assert asked == [f"/{archive.name}"]
    warnings = [line for line in err.splitlines() if "worse than guessing" not in line]
    assert len(warnings) == 3 and "NO GPU FOUND" in err
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["replicas"], result["eval_examples"], result["global_step"]) == (2, 10, 2)
    for folder in ("tfds", "tfds/cifar10", "tfds/cifar10/3.0.2"):
        test = cifar10.load(tmp_path / folder).test
        assert sorted(test.labels) == sorted(cifar_batches()["test_batch"][1])
        assert test.images[:, 0, 0, 0].tolist() == test.labels.tolist()
    with pytest.raises(InputError, match="holds cifar10"):
        mnist.load(tmp_path / "tfds/cifar10")


def test_a_failed_download_gives_up_at_once_and_names_the_alternatives(tmp_path, monkeypatch):
    tries = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

        def log_request(self, *_):
            tries.append(self.path)

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    builder = tfds._tfds().builder_cls("cifar10")
    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{httpd.server_port}/cifar.tar.gz"
        info = builder._cifar_info.fget(builder)._replace(url=url)
        with (
            mock.patch.object(builder, "_cifar_info", info),
            pytest.raises(InputError, match="could not be downloaded. --data_dir takes"),
        ):
            cifar10.load(None)
        httpd.shutdown()
    assert len(tries) == 2
