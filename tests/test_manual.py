"""The manual's Python blocks run as they are printed, and its links and flags exist."""

import contextlib
import csv
import functools
import http.client
import importlib
import io
import itertools
import json
import re
import runpy
import shlex
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from official.__main__ import COMMANDS
from official.utils import Estimator
from official.utils.check import command as check
from official.utils.run.recipe import load_recipe
from tests import bert
from tests.helpers import ROOT, examples_in, finish, python, write_cifar
from tests.images import picture
from tests.utils.training.test_workers import start as start_workers

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def prose_of(path):
    return FENCE.sub("", path.read_text())


def program_of(path):
    """A page's Python blocks as one program, in which each line has its number in the page.

    It leaves out the blocks that write or read `runs/old`, a model_dir of tf.estimator. Those need
    the extra `legacy`, so tests/extras/test_legacy.py runs them. It also leaves out the clients of
    ONNX files, which tests/utils/export/test_onnx_clients.py runs without TensorFlow.
    """
    text, program = path.read_text(), ""
    for block in FENCE.finditer(text):
        if block[1] in ("python", "py") and not re.search(
            '"runs/old"|import onnxruntime', block[2]
        ):
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


FILES = {
    "cifar10": lambda path: write_cifar(path, per_file=52),
    "google/bert_uncased_L-2_H-128_A-2": bert.write_hugging_face,  # a folder wins over the hub
    "sentence-transformers/all-MiniLM-L6-v2": bert.write_hugging_face,
    "cat.png": lambda path: picture("red").save(path),
}
"""What the blocks read, by its path from the working folder, with a function that writes it."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with FILES in it, from which modules can be imported."""
    for name, write in FILES.items():
        write(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def take_two_steps_at_most(monkeypatch):
    train = Estimator.train

    def briefly(self, *arguments, **options):
        options |= {"steps": min(options["steps"], 2)} if options.get("steps") else {}
        return train(self, *arguments, **options)

    monkeypatch.setattr(Estimator, "train", briefly)


def serves_its_model(page, out):
    def post(content):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("POST", "/", content)
        with connection.getresponse() as response:
            return response.status, json.load(response).get("label")

    with page.ThreadingHTTPServer(("127.0.0.1", 0), page.Classify) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            answers = [post(Path("cat.png").read_bytes()), post(b"no image")]
        finally:
            server.shutdown()
    return answers == [(200, page.rows[0]["label"]), (400, None)] and len(page.maps) == 4


OUTCOMES = {
    "bert.md": lambda page, out: out == "(1, 7, 16) (1, 16)\n",
    "debugging.md": lambda page, out: out.count("gradients/resnet/") > 8,
    "export.md": lambda page, out: out == "(2, 10)\n",
    "keras.md": lambda page, out: page.scores["auc"] > 0.98 and page.scores["eval_examples"] == 569,
    "porting.md": lambda page, out: page.scores["accuracy"] > 0.9 and page.first == {"classes": 0},
    "sweeps.md": lambda page, out: page.study.trials[1].state.name == "PRUNED",
    "tuning.md": lambda page, out: page.estimator.state.step == 2,
    "using-a-model.md": serves_its_model,
}
"""What a page's variables and output must be. Any other page has only to run, and so it is spared
all but two of the `steps` that it gives to `Estimator.train`."""


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if program_of(PAGES[name])])
def test_the_python_blocks_run(name, folder, monkeypatch, capsys):
    if name not in OUTCOMES:
        take_two_steps_at_most(monkeypatch)
    module = "page_" + re.sub(r"\W", "_", name)
    (folder / f"{module}.py").write_text(program_of(PAGES[name]))
    page, out = importlib.import_module(module), capsys.readouterr().out
    assert name not in OUTCOMES or OUTCOMES[name](page, out), out


def statuses_of_check(capsys):
    return [line.split()[0] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_the_wine_recipe_reaches_its_threshold_and_passes_check(folder, capsys):
    (folder / "wine.py").write_text(examples_in("adding-a-model.md")[0])
    load_recipe("wine.py").main(["--units", "32", "--stop_threshold", "0.9"])
    assert json.loads((folder / "runs/wine/result.json").read_text())["stop_reason"] == "threshold"
    capsys.readouterr()
    check.main(["wine.py"])
    assert set(statuses_of_check(capsys)) == {"pass"}


def write_table(path, count):
    """The label depends on a cross of the texts, and on a number."""
    random = np.random.default_rng(count)
    jobs, cities = (
        random.choice(["chef", "nurse, senior"], count),
        random.choice(["Köln", "Oslo"], count),
    )
    ages, hours = random.integers(18, 70, count), random.normal(40, 8, count).round(1)
    labels = ((jobs == "chef") == (cities == "Oslo")) & (ages > 25)
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = zip(jobs, cities, ages, hours, labels.astype(int), strict=True)
        csv.writer(file).writerows([("job", "city", "age", "hours", "label"), *rows])


SERVE = """
import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
raw = {"job": ["chef", "chef"], "city": ["Oslo", "Köln"], "age": [50.0] * 2, "hours": [40.0] * 2}
served = model.signatures["serving_default"](**{k: tf.constant(v)[:, None] for k, v in raw.items()})
print(*served["output"].numpy().round().ravel(), "official" in sys.modules)
"""


@pytest.fixture
def wide_and_deep(tmp_path):
    """The file of the recipe in keras.md, and settings under which it learns our tables."""
    (main := tmp_path / "wide_deep.py").write_text(examples_in("keras.md")[1])
    write_table(tmp_path / "train.csv", 320)
    write_table(tmp_path / "test.csv", 101)
    settings = {"data_dir": tmp_path, "train_steps": 60, "steps_per_eval": 60, "batch_size": 32}
    return str(main), settings


@pytest.mark.slow
def test_wide_and_deep_passes_check_learns_and_serves(wide_and_deep, tmp_path, capsys):
    main, settings = wide_and_deep
    check.main([main, "--data_dir", str(tmp_path)])
    statuses = statuses_of_check(capsys)
    # Its model_fn needs the data and so cannot be imported. Its strings rule out XLA and a GPU.
    assert statuses == ["skip"] + ["pass"] * 6 + ["skip"] * 2
    result = load_recipe(main).run(settings | {"model_dir": tmp_path / "run"})
    assert (result["eval_examples"], result["metrics"]["accuracy"] > 0.9) == (101, True)
    assert finish(python("-c", SERVE, result["export"]["path"]))[0] == "1.0 0.0 False\n"


@pytest.mark.exhaustive
def test_wide_and_deep_gives_the_same_on_two_workers(wide_and_deep, tmp_path):
    main, settings = wide_and_deep
    workers = start_workers(tmp_path / "two", settings, main=[main])
    alone = load_recipe(main).run(settings | {"model_dir": tmp_path / "one"})
    for process in workers:
        finish(process)
    together = json.loads((tmp_path / "two/result.json").read_text())
    assert together["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
    assert together["eval_examples"] == 101
    assert finish(python("-c", SERVE, together["export"]["path"]))[0] == "1.0 0.0 False\n"


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_and_their_anchors_resolve():
    links = [
        (path, link)
        for path in {*PAGES.values(), *ROOT.glob("*.md")}
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose_of(path))
    ]
    links += [
        (ROOT / path.name, link)
        for package in ("official", "utils", "models", "benchmarks")
        for path in (ROOT / package).rglob("*.py")
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
    ]
    broken = []
    for path, link in links:
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(f"{path.name}: {link}")
    assert len(links) > 50 and not broken


FLAG = re.compile(r"(?<![\w-])--[a-z][\w.-]*\w")
PROGRAM = re.compile(r"(official|benchmarks)(\.\w+)+|official \w+")
OTHER_FLAGS = {"--flag", "--gpus", "--logdir"}  # a placeholder, a benchmark task's, and XProf's


@functools.cache
def flags_of(program):
    """The flags that the help of `python -m PROGRAM` lists, and their `--no` forms."""
    module, *command = program.split()
    if module.startswith("benchmarks."):  # they may need extras to start
        text = (ROOT / f"{module.replace('.', '/')}.py").read_text()
    else:
        has_settings = hasattr(importlib.import_module(module), "recipe")
        arguments = [module, *command, "--helpfull" if has_settings else "--help"]
        with (
            mock.patch.object(sys, "argv", arguments),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.suppress(SystemExit),
        ):
            runpy.run_module(module, run_name="__main__")
        text = " ".join(re.findall(r"^  (-.*?)(?:  | \(default|$)", out.getvalue(), re.M))
    flags = {"--help", "--helpfull", *FLAG.findall(text)}
    return flags | {flag.replace("--", "--no", 1) for flag in flags}


def flags_in_commands(path):
    """Each flag in a page's shell blocks, with the last of our programs that is named before it."""
    script = "".join(code for kind, code in FENCE.findall(path.read_text()) if kind == "sh")
    for name, body in re.findall(r"^(\w+)\(\) \{ (.*) \"\$@\"; \}", script, re.M):
        script = re.sub(rf"^{name} ", f"{body} ", script, flags=re.M)
    for line in script.replace("\\\n", " ").splitlines():
        program, words = None, shlex.split(line, comments=True)
        for before, word in itertools.pairwise(["", *words]):
            name = f"official {word}" if before == "official" else word
            if PROGRAM.fullmatch(name):
                yield (program := name), "--help"
            elif program and (flag := FLAG.match(word)):
                yield program, flag[0]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_the_flags_in_commands_and_in_prose_exist():
    used = {(name, *each) for name, path in PAGES.items() for each in flags_in_commands(path)}
    assert ("compression.md", "official.resnet.cifar10_main", "--gap_ft") in used
    assert not [(name, who, flag) for name, who, flag in used if flag not in flags_of(who)]

    programs = {who for _, who, _ in used} | {f"official {command}" for command in COMMANDS}
    programs |= {f"benchmarks.{path.stem}" for path in ROOT.glob("benchmarks/*.py")}
    known = set().union(OTHER_FLAGS, *map(flags_of, programs))
    named = {(name, flag) for name, path in PAGES.items() for flag in FLAG.findall(prose_of(path))}
    assert not [(name, flag) for name, flag in named if flag not in known]
