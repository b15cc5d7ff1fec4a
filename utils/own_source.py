"""This package's own source, for a job that runs elsewhere or for a submission."""

import os
from pathlib import Path

import official


def package_files() -> dict[str, bytes]:
    """The content of every source file, by its path from the folder that holds `official`."""
    root, contents = Path(official.__file__).parent, {}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [each for each in subfolders if Path(folder, each, "__init__.py").exists()]
        for path in (Path(folder, name) for name in names):
            if path.suffix in (".py", ".html", ".cfg"):
                contents[f"official/{path.relative_to(root)}"] = path.read_bytes()
    return contents


def shipped_data() -> dict[str, bytes]:
    """Likewise for the trained weights and the reference curves that the package ships."""
    root = Path(official.__file__).parent
    folders = (root / "utils/weights", root / "utils/run/reference_runs")
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {f"official/{path.relative_to(root)}": path.read_bytes() for path in paths}
