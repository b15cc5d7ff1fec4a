import dataclasses
import json

import pytest

from official.resnet import cifar10_main
from official.utils import files
from official.utils.report import command
from official.utils.run import references
from official.utils.run.records.run_folder import RunFolder
from tests import toy

COMMANDS = {
    "fast-cifar10": {"recipe": "fast"},
    "fast93-cifar10": {"recipe": "fast93"},
    "resnet20-cifar10": {"resnet_size": 20},
}
pytestmark = pytest.mark.usefixtures("no_export")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    toy.run(folder, train_epochs=2)
    return references.Reference.of_run("toy", RunFolder(str(folder)), toy.ToySettings)


@pytest.fixture
def shipped(ours, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(references, "FOLDER", tmp_path_factory.mktemp("shipped"))
    files.write_json(str(references.FOLDER / "toy.json"), dataclasses.asdict(ours))
    return ours


def test_a_run_with_another_seed_is_shown_the_reference_in_its_log_and_report(
    shipped, tmp_path, log
):
    toy.run(tmp_path / "run", train_epochs=2, seed=5, steps_per_eval=3)
    lines = [line for line in log.messages if "reference run" in line]
    first, last = shipped.evaluations
    assert len(lines) == 3 and "toy (seed 0, fp32) had at step 4:" in lines[0]
    assert f"loss {first['loss']:.4f}" in lines[0] and f"loss {last['loss']:.4f}" in lines[2]
    command.main([str(tmp_path / "run"), "-o", str(tmp_path / "page.html")])
    assert (tmp_path / "page.html").read_text().count("the reference run toy (seed 0, fp32)") == 1


def test_a_small_score_is_shown_with_three_digits(ours, tmp_path, log, monkeypatch):
    scores = {"distance": 0.003012, "error": -2e-5, "misses": 0.0, "accuracy": 0.90521}
    last = ours.evaluations[-1]["global_step"]
    small = dataclasses.replace(ours, evaluations=[scores | {"global_step": last}])
    monkeypatch.setattr(references, "shipped", lambda: [small])
    toy.run(tmp_path, train_epochs=2)
    assert "distance 0.00301, error -2.00e-05, misses 0.0000, accuracy 0.9052" in log.text


@pytest.mark.parametrize(
    "change", [{"learning_rate": 0.2}, {"train_epochs": 1}, {"max_eval_steps": 1}]
)
def test_a_run_with_other_settings_is_shown_none(shipped, tmp_path, log, change):
    toy.run(tmp_path, **{"train_epochs": 2} | change)
    assert "Evaluation at step" in log.text and "reference run" not in log.text


@pytest.mark.slow
def test_a_run_whose_schedule_was_reshaped_is_shown_none(tmp_path, monkeypatch):
    for name, lengths in (("ours", [2]), ("extended", [1, 2])):
        for epochs in lengths:
            toy.run(tmp_path / name, train_epochs=epochs, decay=True)
    ours, extended = (RunFolder(str(tmp_path / name)) for name in ("ours", "extended"))
    reference = references.Reference.of_run("toy", ours, toy.ToySettings)
    monkeypatch.setattr(references, "shipped", lambda: [reference])
    assert references.matching(ours) == reference and references.matching(extended) is None


def test_a_curve_that_is_not_finished_is_not_shown_past_its_end(ours):
    first = ours.evaluations[0]
    begun = dataclasses.replace(ours, evaluations=[first])
    assert begun.nearest(first["global_step"]) == first
    assert begun.nearest(first["global_step"] + 1) is None


def test_a_run_on_other_data_is_shown_none(shipped, tmp_path):
    toy.run(tmp_path, train_epochs=2)
    folder = RunFolder(str(tmp_path))
    assert references.matching(folder) == shipped
    data = folder.data()
    other = {"digest": "other"}
    for change in (
        {"train": data["train"] | other},
        {"evaluation": data["evaluation"] | other},
        {"earlier_train": [data["train"] | other]},
    ):
        folder.update_data(**data | change)
        assert references.matching(folder) is None


def test_each_shipped_reference_has_the_settings_of_todays_recipe():
    """If a recipe changed, run it again. If a setting is only new, add it with its default."""
    found = {each.name: each.settings for each in references.shipped()}
    assert found.keys() == COMMANDS.keys()
    names = references.deciding_settings(cifar10_main.Cifar10Settings)
    for name, given in COMMANDS.items():
        today = json.loads(files.to_json(cifar10_main.recipe.resolve(given).as_dict()))
        assert found[name] == {key: today[key] for key in names}
