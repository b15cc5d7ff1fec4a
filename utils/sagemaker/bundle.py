"""The source that a job runs: this package, a recipe of the user's own, and an entry script."""

import io
import os
import tarfile
from pathlib import Path

import official
from official.utils import files

ENTRY = "zoo_entry.py"
_SCRIPT = """from official.utils.run.recipe import load_recipe

load_recipe({module!r}).main()
"""


def pack(module: str) -> bytes:
    """A .tar.gz. `module` is a main of ours, or a .py file, which goes without its neighbours."""
    root, contents = Path(official.__file__).parent, {}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [each for each in subfolders if Path(folder, each, "__init__.py").exists()]
        for path in (Path(folder, name) for name in names):
            if path.suffix in (".py", ".html", ".cfg"):
                contents[f"official/{path.relative_to(root)}"] = path.read_bytes()
    if module.endswith(".py"):
        contents[os.path.basename(module)] = files.read_bytes(module)
        module = os.path.basename(module).removesuffix(".py")
    contents[ENTRY] = _SCRIPT.format(module=module).encode()
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in sorted(contents.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()
