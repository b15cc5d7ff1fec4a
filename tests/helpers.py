import gzip
import hashlib
import json
import os
import pickle
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def sampled(cases, *chosen):
    """Parameters of which CI runs those that contain a `chosen` text. The others are exhaustive."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if any(text in str(case) for text in chosen) else pytest.mark.exhaustive,
        )
        for case in cases
    ]


def python(*arguments, env=None, **options):
    """Starts Python in the repository, as a user's shell would: without our tuning variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TF")}
    inherited["TF_NUM_INTRAOP_THREADS"] = "1"  # it shares the cores with other tests
    defaults = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=inherited | (env or {}), **(defaults | options))


def finish(process, status=0):
    """Waits for it to exit with `status`, and returns its standard output and error."""
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, (out, err)
    return out, err


def fingerprint(folder):
    """Every file in a folder, with a digest of its content."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def cifar_batches(per_file=8, test=10):
    """{name: (planar images, labels)}, in which the label shows in the pixels."""
    random, batches = np.random.default_rng(0), {}
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        count = test if name == "test_batch" else per_file
        labels = random.integers(10, size=count, dtype=np.uint8)
        planes = random.integers(256, size=(count, 3072), dtype=np.uint8)
        planes[:, 0] = labels
        batches[name] = planes, labels
    return batches


def write_cifar(parent, *, binary=True, protocol=2, **sizes):
    folder = Path(parent, "cifar-10-batches-bin" if binary else "cifar-10-batches-py")
    folder.mkdir(parents=True)
    for name, (planes, labels) in cifar_batches(**sizes).items():
        if binary:
            (folder / f"{name}.bin").write_bytes(np.column_stack([labels, planes]).tobytes())
        else:
            batch = {b"data": planes, b"labels": labels.tolist(), b"batch_label": b"a batch"}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n")
    return folder


def write_mnist(folder, *, zipped=False):
    """Returns the test images and labels."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for prefix, count in (("train", 40), ("t10k", 13)):
        images = random.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = random.integers(10, size=count, dtype=np.uint8)
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            content = header + array.tobytes()
            name = f"{prefix}-{kind}-idx{array.ndim}-ubyte" + ".gz" * zipped
            Path(folder, name).write_bytes(gzip.compress(content) if zipped else content)
    return images, labels


def write_squad(path, questions_by_passage):
    paragraphs = [{"context": text, "qas": qas} for text, qas in questions_by_passage.items()]
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path


def examples_in(page):
    """The Python blocks of a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
