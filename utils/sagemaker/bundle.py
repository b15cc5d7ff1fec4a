"""Packs the source that a job runs: this package, the user's recipe, and an entry script."""

import io
import os
import tarfile

from official.utils import files, own_source

ENTRY = "zoo_entry.py"
_SCRIPT = """import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from official.utils.run.recipe import load_recipe

load_recipe({module!r}).main()
"""


def pack(module: str) -> bytes:
    """Returns the source as a .tar.gz. `module` is an `official` main or a .py file.

    Other files in the .py file's folder are not packed.
    """
    contents = own_source.package_files() | own_source.shipped_data()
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
