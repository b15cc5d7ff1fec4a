"""Compares runs on one self-contained HTML page: curves, throughput, and differing settings."""

import argparse
from collections.abc import Sequence

from official.utils import user_output
from official.utils.report import page, runs


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official report", description=__doc__)
    parser.add_argument("run_dirs", nargs="+", help="The run folders to compare.")
    parser.add_argument(
        "-o", "--output", default="report.html", help="Write the page here. Default: report.html."
    )
    parser.add_argument("--overwrite", action="store_true", help=user_output.OVERWRITE_HELP)
    options = parser.parse_args(arguments)
    is_report = user_output.starts_with(r"<!doctype html>.*<title>Run report</title>")
    output = user_output.Output(options.output, is_report, options.overwrite)
    output.write(page.render([runs.read_run(path) for path in options.run_dirs]))
    print(f"Wrote {options.output}")
