import os
import re

import pytest

from official.utils import InputError
from official.utils.report import command, runs
from tests import toy


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    paths = [root / "plain", root / "<script>&"]
    toy.run(paths[0], train_epochs=2, save_summary_steps=2)
    toy.run(paths[1], train_epochs=2, learning_rate=0.5, benchmark_test_id="<b>bold</b>")
    return [str(path) for path in paths]


def test_curves_come_from_the_events_and_the_evaluations(folders):
    run = runs.read_run(folders[0])
    assert list(run.training["loss"]) == list(run.training["examples_per_sec"]) == [2, 4, 6, 8]
    assert run.training["learning_rate"][8] == pytest.approx(0.1)
    assert run.evaluation["accuracy"][8] == run.result["metrics"]["accuracy"]


def test_the_page_stands_alone_and_shows_what_differs(folders, tmp_path):
    command.main([*folders, "--output", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;&amp;" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) >= 6 and all(each.startswith("data:") for each in sources)
    differing = page.split("Settings that differ")[1].split("</table>")[0]
    names = re.findall(r"<tr><th>(\w+)</th><td>", differing)
    assert names == ["benchmark_test_id", "learning_rate", "save_summary_steps"]


def test_a_killed_run_is_reported_as_far_as_it_got(tmp_path):
    toy.run(tmp_path, train_epochs=2, save_summary_steps=2)
    (tmp_path / "result.json").unlink()
    (events,) = tmp_path.glob("events.out.*")
    os.truncate(events, events.stat().st_size - 1000)  # of about 500 bytes for each step
    command.main([str(tmp_path), "-o", str(tmp_path / "page.html")])
    assert "unfinished" in (tmp_path / "page.html").read_text()
    assert 0 < len(runs.read_run(str(tmp_path)).training["loss"]) < 4


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        command.main([str(tmp_path)])
