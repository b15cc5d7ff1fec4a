"""Writes a submission's folder, and runs mlperf-logging's checkers on it."""

import csv
import importlib.metadata
import importlib.util
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official.utils import files, own_source
from official.utils.mlperf.rules import RULESETS

REPORTS = "checks"
"""The folder beside the submission that holds each tool's output."""
_CODE = "reference-zoo"
"""The implementation's name, and so the folder of its source."""


class Verdict(NamedTuple):
    tool: str
    status: str
    """pass, FAIL or skip."""
    detail: str


class Submission:
    """One benchmark's results on one system, in a local folder `root`."""

    def __init__(self, root: Path, benchmark: str, system: Mapping[str, str]) -> None:
        self.root, self._benchmark, self._system = root, benchmark, system
        self._ruleset = RULESETS[benchmark]
        self.name, system_name = (_file_name(system[k]) for k in ("submitter", "system_name"))
        self._system_name = system_name
        self._description = f"{self.name}/systems/{system_name}.json"
        self._results = f"{self.name}/results/{system_name}/{benchmark}"
        self._logs: list[str] = []

    def write(self, logs: Sequence[bytes], command: Sequence[str], seeds: Sequence[int]) -> None:
        """Writes the logs, the system's description and the code. `command` is module and flags."""
        self._logs = [f"{self._results}/result_{number}.txt" for number in range(len(logs))]
        contents: dict[str, str | bytes] = dict(zip(self._logs, logs, strict=True))
        contents[self._description] = files.to_json(self._system, indent=2) + "\n"
        folder = f"{self.name}/benchmarks/{self._benchmark}/implementations"
        contents |= {f"{folder}/{_CODE}/{k}": v for k, v in _code(command[0]).items()}
        scripts = _scripts(self._system_name, command, seeds)
        contents |= {f"{folder}/{self._system_name}/{k}": v for k, v in scripts.items()}
        for name, content in contents.items():
            files.write_with_folders(str(self.root / name), content)

    @property
    def scaling(self) -> float:
        """The factor by which MLPerf raises the time of runs that converge before the reference."""
        path = self.root / self._results / "scaling.json"  # which the package checker writes
        return float(files.read_json(str(path))["scaling_factor"]) if path.exists() else 1.0

    def check(self, minutes: float) -> list[Verdict]:
        """Runs every checker. `minutes` is our score before scaling."""
        # The verdicts come from the output, since most tools exit with 0 whatever they find.
        package = self._tool("package_checker", self.name, "training", self._ruleset)
        system = self._tool("system_desc_checker", self._description, "training", self._ruleset)
        return [
            _verdict("package", "FOUND NO ERRORS" in package, package, "found no errors"),
            self._compliance(),
            _verdict("system", "checker passed" in system, system, "has every field"),
            self._convergence(),
            self._summary(minutes * self.scaling),
        ]

    def _compliance(self) -> Verdict:
        options = ("--usage=training", f"--ruleset={self._ruleset}")
        outputs = [self._tool("compliance_checker", *options, each) for each in self._logs]
        failed = [each for each in outputs if "INFO - SUCCESS" not in each]
        passed = f"{len(outputs) - len(failed)} of {len(outputs)} logs comply"
        return _verdict("compliance", len(failed) <= 1, "".join(failed), passed)

    def _convergence(self) -> Verdict:
        if self._system["division"] != "closed":
            return Verdict("convergence", "skip", "only the closed division is compared")
        output = self._tool("rcp_checker", self._results, f"--rcp_version={self._ruleset}")
        passed = re.search(r"INFO - (.*), RCP test PASSED", output)
        return _verdict("convergence", bool(passed), output, passed[1] if passed else "")

    def _summary(self, score: float) -> Verdict:
        table = self.root / REPORTS / "summary.csv"
        options = (self.name, "training", self._ruleset, f"--csv={REPORTS}/{table.name}")
        output = self._tool("result_summarizer", *options)
        rows = list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []
        if not (rows and rows[0][self._benchmark]):
            return _verdict("summarizer", False, output, "")
        theirs = float(rows[0][self._benchmark])
        if math.isclose(theirs, score, rel_tol=1e-9):
            return Verdict("summarizer", "pass", f"{theirs:.3f} minutes")
        reason = "it takes the time of any log that complies, even one that missed the target"
        return Verdict("summarizer", "FAIL", f"{theirs:.3f} minutes, not {score:.3f}: {reason}")

    def _tool(self, name: str, *arguments: str) -> str:
        """Runs a tool, and returns its output, which it also adds to the tool's report."""
        command = [sys.executable, "-m", f"mlperf_logging.{name}", *arguments]
        output = subprocess.run(
            command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout
        (self.root / f"{name}.log").unlink(missing_ok=True)  # a second copy of the output
        (self.root / REPORTS).mkdir(exist_ok=True)
        files.append(str(self.root / REPORTS / f"{name}.txt"), output)
        return output


def _verdict(tool: str, has_passed: bool, output: str, if_passed: str) -> Verdict:
    if has_passed:
        return Verdict(tool, "pass", if_passed)
    error = re.search(r"(?:Failed checks|ERROR|Error)\W*(.+)", output)
    return Verdict(tool, "FAIL", f"{error[1].strip() if error else 'no verdict':.200}")


def _file_name(text: str) -> str:
    """Keeps only plain characters, since the checkers use a folder's name as a pattern."""
    name = re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("._-") or "unnamed"
    return f"{name}_org" if re.fullmatch(rf"{REPORTS}|seed_\d+", name) else name


def _code(main: str) -> dict[str, str | bytes]:
    """Returns the files of the code that ran, and its pinned requirements."""
    contents: dict[str, str | bytes] = dict(own_source.package_files())
    module = importlib.util.find_spec(main)
    if module and module.origin and not main.startswith("official."):
        contents[f"{main.replace('.', '/')}.py"] = files.read_bytes(module.origin)
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    pins = (f"{name}=={installed[name]}\n" for name in installed.keys() - {"reference-zoo"})
    return contents | {"requirements.txt": "".join(sorted(pins, key=str.lower))}


def _scripts(system: str, command: Sequence[str], seeds: Sequence[int]) -> dict[str, str]:
    """Returns the files that MLPerf's rules ask for to repeat the results on one system."""
    options = f"--runs={len(seeds)} --first_seed={seeds[0]}"
    public = shlex.join(map(files.without_credentials, command))
    start = f'#!/bin/sh\ncd "$(dirname "$0")/../{_CODE}" &&'
    facts = {"system": system, "implementation": _CODE, "command": public, "seeds": list(seeds)}
    return {
        f"{system}_{_CODE}.json": files.to_json(facts, indent=2) + "\n",
        "setup.sh": f"{start} python -m pip install -r requirements.txt\n",
        "init_datasets.sh": "#!/bin/sh\necho 'Put the data where run_and_time.sh names it.'\n",
        "run_and_time.sh": f"{start} python -m official mlperf {options} {public}\n",
        "README.md": f"# Reference Zoo\n\nThe code that made the results is in `../{_CODE}`. To "
        "repeat them, put the data where `run_and_time.sh` names it, relative to that folder. The "
        "data needs no further preparation. Then run:\n\n"
        "```sh\nsh setup.sh\nsh run_and_time.sh\n```\n",
    }
