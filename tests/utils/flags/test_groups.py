"""Settings are composed from groups, and one pure function merges their sources."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import pytest

from official.utils import Group, InputError, RunSettings, group, setting
from official.utils.flags import command_line
from official.utils.flags.resolution import Layers, merge


@dataclass(frozen=True, kw_only=True)
class Sgd(Group):
    refused: ClassVar = {"lr_decay": "the rate is constant"}

    rate: float = setting(0.1, "The learning rate.", "lr")
    momentum: float = setting(0.9, "The momentum.")

    def validate(self, settings):
        if self.rate * settings.batch_size > 100:
            raise InputError("the rate is too high for this batch")


@dataclass(frozen=True, kw_only=True)
class Mine(RunSettings):
    recipes: ClassVar = {"slow": {"rate": 0.001, "momentum": 0.5}}

    sgd = group(Sgd, momentum=0.8)


def test_a_groups_settings_are_flat_fields_and_flags():
    settings = Mine.create(command_line.overrides_from_arguments(Mine, ["--lr", "0.2"]))
    assert (settings.rate, settings.momentum, settings.as_dict()["rate"]) == (0.2, 0.8, 0.2)
    assert settings.sgd == Sgd(rate=0.2, momentum=0.8)


def test_a_group_checks_its_part_and_adds_to_what_is_refused():
    with pytest.raises(InputError, match="too high"):
        Mine(rate=5)
    for name in ("lr_decay", "bigquery_run_table"):
        with pytest.raises(InputError, match=f"{name} is not accepted"):
            Mine.create({name: 1})


def test_a_clash_of_names_fails_when_the_class_is_defined():
    with pytest.raises(TypeError, match="two settings named 'rate'"):
        type("Twice", (Mine,), {"other": group(Sgd)})
    with pytest.raises(TypeError, match="no setting 'momentun'"):
        group(Sgd, momentun=0.5)


def test_dataclasses_replace_equals_the_constructor():
    changed = dataclasses.replace(Mine(momentum=0.7), recipe="slow")
    assert changed == Mine(momentum=0.7, recipe="slow")
    assert (changed.rate, changed.momentum, changed.given) == (0.001, 0.7, {"momentum", "recipe"})


def test_each_layer_overrides_those_before_it():
    names = [field.name for field in dataclasses.fields(Layers)]
    for count in range(1, len(names) + 1):
        layers = Layers(**{name: {"seed": n} for n, name in enumerate(names[:count], 1)})
        assert merge(Mine, layers).seed == count
    merged = merge(Mine, Layers(implied={"rate": 0.3}, given={"recipe": "slow"}))
    assert (merged.rate, merged.momentum, merged.given) == (0.3, 0.5, {"recipe"})


def test_a_new_default_with_a_plain_type_keeps_the_settings_checks(tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Mine(RunSettings):
        model_dir: str = "~/mine"
        train_epochs: float = 10
        batch_size: int = 8

    monkeypatch.setenv("HOME", "/home/ann")
    assert Mine().model_dir == "/home/ann/mine"
    assert Mine(model_dir=tmp_path).model_dir == str(tmp_path)
    for name in ("train_epochs", "batch_size"):
        with pytest.raises(InputError, match=f"{name} should be greater than 0"):
            Mine(**{name: 0})
