"""Compares runs on one self-contained HTML page: curves, throughput, and differing settings."""

from collections.abc import Sequence

from official import _arguments
from official.utils import user_output
from official.utils.report import page, runs


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("report", arguments)
    is_report = user_output.starts_with(r"<!doctype html>.*<title>Run report</title>")
    output = user_output.Output(options.output, is_report, options.overwrite)
    folders = [each for path in options.run_dirs for each in runs.of_sweep(path) or [path]]
    output.write(page.render([runs.read_run(path) for path in folders]))
    print(f"Wrote {options.output}")
