"""A user's file appears whole or not at all, and replaces only one of its own kind."""

import os
import signal
from pathlib import Path

import pytest

from official.utils import InputError, user_output

IS_OURS = user_output.starts_with("ours")
HOLDS_OURS = user_output.holds("index", r"part\d")


def fill(folder, *names):
    Path(folder).mkdir(exist_ok=True)
    for name in names:
        Path(folder, name).write_text(name)


def test_only_a_file_of_the_same_kind_is_replaced_unless_told(tmp_path):
    path = tmp_path / "new" / "out"
    for text in ("ours 1", "ours 2", "theirs"):
        user_output.Output(str(path), IS_OURS).write(text)
        assert path.read_text() == text
    with pytest.raises(InputError, match="--overwrite"):
        user_output.Output(str(path), IS_OURS, overwrite=False)
    user_output.Output(str(path), IS_OURS, overwrite=True).write("ours")
    assert path.read_text() == "ours" and os.listdir(path.parent) == ["out"]


def test_a_file_that_appears_meanwhile_is_safe(tmp_path):
    output = user_output.Output(str(tmp_path / "out"), IS_OURS)
    (tmp_path / "out").write_text("theirs")
    with pytest.raises(InputError, match="or move it"):
        output.write("ours")
    assert (tmp_path / "out").read_text() == "theirs" and os.listdir(tmp_path) == ["out"]


def test_overwrite_spares_inputs_and_what_is_no_file(tmp_path, monkeypatch):
    fill(tmp_path / "data", "table")
    os.mkfifo(tmp_path / "pipe")
    table = str(tmp_path / "data" / "table")
    for name, is_folder in (("data/table", False), ("data", True)):
        with pytest.raises(InputError, match="which this command uses"):
            user_output.Output(str(tmp_path / name), IS_OURS, True, [table], is_folder)
    for name in ("data", "pipe"):
        with pytest.raises(InputError, match="is not a file"):
            user_output.Output(str(tmp_path / name), IS_OURS, True)
    monkeypatch.chdir(tmp_path / "data")
    with pytest.raises(InputError, match="which this command uses"):
        user_output.Output("..", HOLDS_OURS, True, is_folder=True)


def test_a_link_and_the_permissions_stay(tmp_path):
    (real := tmp_path / "real").write_text("ours")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    user_output.Output(str(link), IS_OURS).write("ours again")
    assert link.is_symlink() and real.read_text() == "ours again"
    assert real.stat().st_mode & 0o777 == 0o600


def test_two_writers_do_not_mix(tmp_path):
    output = user_output.Output(str(tmp_path / "out"), IS_OURS)
    with output.replacing() as first, open(first, "w") as file:
        file.write("ours, the slow one")
        output.write("ours, the quick one")
        assert (tmp_path / "out").read_text() == "ours, the quick one"
    assert (tmp_path / "out").read_text() == "ours, the slow one"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_earlier_folder_and_the_rerun_tidies_up(tmp_path):
    fill(folder := tmp_path / "out", "index", "part1")
    output = user_output.Output(f"{folder}/", HOLDS_OURS, is_folder=True)
    if not (child := os.fork()):
        try:
            with output.replacing() as temporary:
                fill(temporary, "part2")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    assert sorted(os.listdir(folder)) == ["index", "part1"] and len(os.listdir(tmp_path)) == 2
    with output.replacing() as temporary:
        fill(temporary, "index", "part3")
    assert sorted(os.listdir(folder)) == ["index", "part3"] and os.listdir(tmp_path) == ["out"]
    fill(folder, "notes")
    with pytest.raises(InputError, match="not of the kind"):
        user_output.Output(str(folder), HOLDS_OURS, is_folder=True)


def test_an_empty_working_folder_is_filled_where_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = user_output.Output(".", HOLDS_OURS, is_folder=True)
    with pytest.raises(KeyError), output.replacing() as folder:
        fill(folder, "part1")
        raise KeyError
    assert not os.listdir()
    with output.replacing() as folder:
        fill(folder, "index")
    assert os.listdir() == ["index"]
