"""Collects this package's own files, for a SageMaker job or an MLPerf submission."""

import os
from pathlib import Path

import official


def package_files() -> dict[str, bytes]:
    """Returns the content of every source file, by its path, which starts with `official/`."""
    root, contents = Path(official.__file__).parent, {}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [each for each in subfolders if Path(folder, each, "__init__.py").exists()]
        for path in (Path(folder, name) for name in names):
            if path.suffix in (".py", ".html", ".cfg"):
                contents[f"official/{path.relative_to(root)}"] = path.read_bytes()
    return contents


def shipped_data() -> dict[str, bytes]:
    """Returns the content of the shipped weights and reference curves, by path."""
    root = Path(official.__file__).parent
    folders = (root / "utils/weights", root / "utils/run/reference_runs")
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {f"official/{path.relative_to(root)}": path.read_bytes() for path in paths}
