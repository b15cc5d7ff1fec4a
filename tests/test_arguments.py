"""Every command answers --help and a mistyped flag before TensorFlow is loaded."""

import pytest

from official import _arguments
from official.utils.debug import rules
from tests.helpers import finish, python

WALK = """
import sys
from official.__main__ import COMMANDS, main

for command in COMMANDS:
    for flag, status in (("--help", 0), ("--no-such-flag", 2)):
        sys.argv = ["official", command, flag]
        try:
            main()
        except SystemExit as end:
            assert end.code == status, (command, flag, end.code)
        else:
            raise AssertionError(f"{command} {flag} went on")
        assert not {"tensorflow", "keras", "numpy"} & sys.modules.keys(), (command, flag)
"""


def test_help_and_mistyped_flags_do_not_wait_for_tensorflow():
    for output in finish(python("-c", WALK)):
        assert all(f"usage: python -m official {name}" in output for name in _arguments.COMMANDS)


def test_the_help_of_inspect_names_every_rule(capsys):
    with pytest.raises(SystemExit):
        _arguments.parse("inspect", ["--help"])
    assert f"all of {', '.join(rules.RULES)}." in " ".join(capsys.readouterr().out.split())
