"""Reads MLPerf logs."""

import json
import re

from tests.helpers import python


def events(path, key):
    lines = (json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines())
    return [line for line in lines if line["key"] == key]


def values(path, key):
    return [event["value"] for event in events(path, key)]


def status(path):
    (stop,) = events(path, "run_stop")
    return stop["metadata"]["status"]


def complaints(path, ruleset="4.0.0"):
    """The real compliance checker's exit status, and what it objects to."""
    module = "mlperf_logging.compliance_checker"
    process = python(
        "-m", module, "--usage=training", f"--ruleset={ruleset}", path, cwd=path.parent
    )
    output = "".join(process.communicate(timeout=120))
    return (
        process.returncode,
        set(re.findall(r"WARNING - .*|Failed checks.*|ERROR - (?!FAILED).*", output)),
        output,
    )
