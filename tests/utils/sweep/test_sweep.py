import csv
import json
import multiprocessing
import shutil
import time
from pathlib import Path

import psutil
import pytest

from official.utils import InputError
from official.utils.errors import ZooError
from official.utils.logs import console
from official.utils.report import charts, seeds, tables
from official.utils.report import command as report
from official.utils.report.runs import Run, of_sweep
from official.utils.sweep import command
from official.utils.training.devices import strategy
from tests import toy
from tests.helpers import ROOT, finish, python

STAND_IN = str(Path(__file__).with_name("stand_in.py"))
RATES = "learning_rate=0.05,0.1"


@pytest.fixture(autouse=True)
def no_pdf(request, monkeypatch):
    """Drawing takes longer than all the stand-in's runs, so only the real sweep does it."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setitem(command._WRITERS, "curves.pdf", lambda groups: b"")


def arguments(root, *flags, grid=(RATES,), count=3, main=STAND_IN, options=()):
    own = [*(f"--grid={each}" for each in grid), f"--seeds={count}", f"--output_dir={root}"]
    return [*own, *options, main, *flags]


def rows_in(root):
    return list(csv.DictReader((root / "summary.csv").read_text().splitlines()))


def sweep(root, *flags, **options):
    command.main(arguments(root, *flags, **options))
    return rows_in(root)


def events(root):
    """For each start of the stand-in: `start` or `twice`, its run, its process and its parent."""
    path = root / "events"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_rerun_does_only_what_is_new(tmp_path):
    assert sweep(tmp_path, "--adam", "--bs=8", grid=["learning_rate=0.1"], count=1) == [
        {"learning_rate": "0.1", "runs": "1", "accuracy_mean": "0.1", "accuracy_std": ""}
        | {"loss_mean": "1.0", "loss_std": "", "notes": ""}
    ]
    same = ["--batch_size", "8", "--adam=true"]
    rows = sweep(tmp_path, *same, grid=["learning_rate=1e-1, 0.5"])
    assert len(events(tmp_path)) == 6 and [row["runs"] for row in rows] == ["3", "3"]
    assert [float(row["accuracy_mean"]) for row in rows] == pytest.approx([0.2, 0.6])
    assert [float(row["accuracy_std"]) for row in rows] == pytest.approx([0.1, 0.1])
    assert "| 0.5 | 3 | 0.6000 ± 0.1000 | 1.000 ± 0.000 |" in (tmp_path / "summary.md").read_text()
    shutil.rmtree(tmp_path / "learning_rate=0.5/seed_1")
    assert sweep(tmp_path, *same, grid=["learning_rate=1e-1,0.5"]) == rows
    assert len(events(tmp_path)) == 7


def test_other_flags_are_refused_once_a_run_has_something_to_mix(tmp_path):
    (config := tmp_path / "config.yaml").write_text("dropout: 0.5")
    one = {"grid": ["learning_rate=0.1"], "count": 1}
    (order := tmp_path / "learning_rate=0.1_0").write_text("crash")
    with pytest.raises(ZooError, match="1 of 1 runs failed"):
        sweep(tmp_path, "--data_dir=mistyped", **one)
    order.unlink()
    rows = sweep(tmp_path, f"--config_file={config}", **one)
    config.write_text("dropout: 0.25")
    with pytest.raises(InputError, match="dropout is 0.25, was 0.5; train_epochs is 2, was not"):
        sweep(tmp_path, f"--config_file={config}", "--train_epochs=2")
    assert len(events(tmp_path)) == 2 and rows_in(tmp_path) == rows


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], {"grid": ["learn_rate=1"]}, "did you mean 'learning_rate'"),
        ([], {"grid": ["learning_rate=0.1,O.2"]}, "learning_rate.*O.2"),
        ([], {"grid": ["learning_rate=0.1,"]}, "takes NAME=VALUE"),
        ([], {"grid": ["learning_rate"]}, "takes NAME=VALUE"),
        ([], {"grid": ["learning_rate=0.1,.10"]}, "gives learning_rate=0.1 twice"),
        ([], {"grid": ["bs=8", "batch_size=4"]}, "gives batch_size twice"),
        ([], {"grid": ["seed=1,2"]}, "see --seeds"),
        (["--xla"], {"grid": ["sync_batch_norm=false,true"]}, "xla cannot compile"),
        (["--md=here"], {}, "model_dir cannot be given"),
        (["--clean"], {}, "clean cannot be given"),
        ([], {"count": 0}, "--seeds must be 1 or more"),
        ([], {"main": "no.such.main"}, "cannot be imported"),
    ],
)
def test_a_mistake_is_named_before_any_run(tmp_path, flags, options, message):
    with pytest.raises(InputError, match=message):
        sweep(tmp_path, *flags, **options)
    assert not list(tmp_path.iterdir())


def test_a_persons_table_is_spared(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match="summary.csv exists"):
        sweep(tmp_path)
    assert not events(tmp_path)


def test_any_value_gets_a_folder_of_its_own(tmp_path):
    grid = ['data_dir=../a,.._a,"b,[*]",None', "adam=true"]
    rows = sweep(tmp_path, "--export", grid=grid, count=1)
    assert [row["data_dir"] for row in rows] == ["../a", ".._a", "b,[*]", "None"]
    flags = [json.loads(each.read_text())["flags"] for each in tmp_path.glob("*/*/result.json")]
    assert len(flags) == 4 and ["--export", "--data_dir=b,[*]", "--adam=true"] in flags
    sweep(tmp_path, "--export", grid=grid[::-1], count=1)
    assert len(events(tmp_path)) == 4


def test_a_run_that_fails_or_diverges_is_shown(tmp_path, log):
    for name, fate in {"0.05_1": "diverged", "0.05_2": "crash", "0.1_0": "no loss"}.items():
        (tmp_path / f"learning_rate={name}").write_text(fate)
    with pytest.raises(ZooError, match="1 of 6 runs failed; see .*0.05/seed_2/sweep.log"):
        sweep(tmp_path)
    assert len(of_sweep(str(tmp_path))) == 5  # the one that crashed has nothing to show
    low, high = rows_in(tmp_path)
    assert (low["runs"], low["notes"]) == ("1", "seed 1: diverged; seed 2: failed")
    assert (high["runs"], high["loss_mean"]) == ("3", "nan") and "out of memory" in log.text
    for name in ("summary.md", "summary.tex"):
        text = (tmp_path / name).read_text()
        assert low["notes"] in text and "not finite" in text
    (tmp_path / "learning_rate=0.05_2").unlink()
    assert sweep(tmp_path)[0]["notes"] == "seed 1: diverged" and len(events(tmp_path)) == 7

    report.main([str(tmp_path), "-o", str(tmp_path / "page.html")])
    table = (tmp_path / "page.html").read_text().split("Over seeds")[1].split("</table>")[0]
    assert "<td>2</td><td>0.1500 ± 0.1414</td>" in table and "seed 1: diverged" in table
    assert "<td>3</td><td>0.2000 ± 0.1000</td><td>not finite</td>" in table


def test_a_file_that_never_calls_its_main_is_a_failure(tmp_path, monkeypatch, log):
    monkeypatch.syspath_prepend(tmp_path)
    (main := tmp_path / "idle_main.py").write_text(
        Path(STAND_IN).read_text().replace(" main()\n", " 0\n")
    )
    with pytest.raises(ZooError, match="1 of 1 runs failed"):
        sweep(tmp_path, main=str(main), grid=[], count=1)
    assert "must call recipe.main()" in log.text


def test_a_slurm_task_is_no_worker_of_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    sweep(tmp_path, grid=[], count=1)
    result = json.loads((tmp_path / "runs/seed_0/result.json").read_text())
    for name, value in result["environment"].items():
        monkeypatch.setenv(name, value)
    assert strategy._cluster_resolver(toy.ToySettings()) is None


@pytest.fixture
def copy_of_the_command():
    """Starts the command in a fork, which need not import TensorFlow again."""
    copies = []

    def as_program(words):
        with console.program():
            command.main(words)

    def start(words):
        copies.append(multiprocessing.get_context("fork").Process(target=as_program, args=[words]))
        copies[-1].start()
        return copies[-1]

    yield start
    for each in copies:
        each.kill()


def status_of(copy):
    until(lambda: copy.exitcode is not None)
    return copy.exitcode


def is_running(process):
    return psutil.pid_exists(process) and psutil.Process(process).status() != psutil.STATUS_ZOMBIE


def test_kills_and_several_copies_give_the_same_summary(tmp_path, copy_of_the_command):
    sweep(tmp_path / "unbroken")
    (root := tmp_path / "broken").mkdir()
    (root / "hold_1").touch()

    def held():
        return [each for each in events(root) if each[1].endswith("seed_1")]

    first, second = (copy_of_the_command(arguments(root)) for _ in range(2))
    until(lambda: len(held()) == 2)
    assert status_of(copy_of_the_command(arguments(root, options=["--nowait"]))) == 0
    assert {(row["runs"], row["notes"]) for row in rows_in(root)} == {("2", "seed 1: unfinished")}
    waiting = [copy_of_the_command(arguments(root)) for _ in range(2)]
    first.kill()
    second.kill()
    until(lambda: len(held()) == 4)
    assert not any(is_running(int(each[2])) for each in held()[:2])
    (root / "hold_1").unlink()
    assert [status_of(each) for each in waiting] == [0, 0]
    assert [each[0] for each in events(root)] == ["start"] * 8
    assert (root / "summary.csv").read_text() == (tmp_path / "unbroken/summary.csv").read_text()


def test_sigterm_lets_the_run_save_and_starts_no_other(tmp_path, copy_of_the_command):
    (tmp_path / "hold_0").touch()
    copy = copy_of_the_command(arguments(tmp_path))
    until(lambda: events(tmp_path))
    copy.terminate()
    assert status_of(copy) == 75
    ((_, _, process, _),) = events(tmp_path)
    assert not is_running(int(process))


def run_with(name, seed, rate=0.1, curve=None):
    result = {"stop_reason": "completed", "metrics": {"f_1": 0.5}, "test": {"metrics": {"f_1": 25}}}
    settings = {"seed": seed, "model_dir": name, "learning_rate": rate}
    return Run(name, "toy", settings, result, {}, {"f_1": curve or {}})


def test_only_other_seeds_of_the_same_settings_and_code_are_grouped(monkeypatch):
    monkeypatch.setattr(seeds, "code_of", lambda run: run.name == "edited")
    runs = [run_with("a", 0), run_with("fast", 1, 0.5), run_with("b", 1), run_with("again", 1)]
    runs.append(run_with("edited", 2))
    names = [[run.name for run in each] for each in seeds.by_settings(runs)]
    assert names == [["a", "b"], ["fast"], ["again"], ["edited"]]
    assert "code differs" in seeds.Group({}, [runs[0], runs[-1]]).notes
    for run in runs:
        run.result["data"] = {"train": {"digest": run.name}}
    assert seeds.Group({}, [runs[0], runs[2]]).notes == "the data differs between the seeds"


def test_a_band_ends_with_its_shortest_seed():
    (axes,) = charts._figure([[{1: 1.0, 2: 2.0}, {1: 3.0, 2: 2.0, 3: 9.0}]], "step").axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 2], [2, 2]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(2 + 2**0.5)


def test_a_users_text_stays_text():
    texts = ["=1+1", "[a]|*b*\n<i>_c_", r"\input{x} 5% $\bad$ --"]
    groups = [seeds.Group({"my_name": text}, [run_with("a", 0)]) for text in texts]
    assert tables.as_csv(groups).splitlines()[:2] == [
        "my_name,runs,f_1_mean,f_1_std,test_f_1_mean,test_f_1_std,notes",
        "'=1+1,1,0.5,,25.0,,",
    ]
    assert r"| \[a\]\|\*b\* \<i\>\_c\_ | 1 | 0.5000 | 25.00 |" in tables.as_markdown(groups)
    latex = tables.as_latex(groups)
    assert r"my\_name & runs" in latex and r"{[}a]\textbar{}{*}b{*} \textless{}i" in latex
    assert r"\textbackslash{}input\{x\} 5\% \$\textbackslash{}bad\$ -{}- & 1" in latex
    assert charts.as_pdf(groups).startswith(b"%PDF")  # As a formula, $\bad$ would raise.


@pytest.mark.slow
def test_a_real_sweep_has_the_scores_of_its_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    (row,) = sweep(tmp_path, main="tests.toy", grid=["learning_rate=0.5"], count=2)
    results = [json.loads(each.read_text()) for each in tmp_path.glob("*/*/result.json")]
    one, other = (each["metrics"]["loss"] for each in results)
    assert float(row["loss_mean"]) == pytest.approx((one + other) / 2)
    assert float(row["loss_std"]) == pytest.approx(abs(one - other) / 2**0.5) and one != other
    assert not list(tmp_path.glob("*/*/export")) and row["notes"] == ""
    assert (tmp_path / "curves.pdf").read_bytes().count(b"/Type /Page ") >= 2


@pytest.mark.exhaustive
def test_the_digits_killed_twice_and_run_by_two_processes(tmp_path):
    def start(root):
        flags = ["--train_steps=24", "--steps_per_eval=8", "--save_summary_steps=4"]
        words = arguments(root, *flags, main="official.resnet.digits_main")
        return python("-m", "official", "sweep", *words)

    def unfinished():
        started = {each.parent.parent for each in root.glob("*/*/checkpoints/*.index")}
        return {each for each in started if not (each / "result.json").exists()}

    finish(start(tmp_path / "unbroken"))
    root = tmp_path / "broken"
    for with_its_run in (False, True):
        before, copy = set(root.glob("*/*/checkpoints/*.index")), start(root)
        until(lambda: unfinished() and set(root.glob("*/*/checkpoints/*.index")) - before, 400)  # noqa: B023
        for child in psutil.Process(copy.pid).children() if with_its_run else []:
            child.kill()
        copy.kill()
        finish(copy, -9)
        assert unfinished()
    for copy in [start(root), start(root)]:
        assert "Running" in finish(copy)[0]
    assert [row["runs"] for row in rows_in(root)] == ["3", "3"]
    assert (root / "summary.csv").read_text() == (tmp_path / "unbroken/summary.csv").read_text()
