"""Imports point one way: from a family of recipes to official.models and official.utils."""

import ast

from tests.helpers import ROOT

PARTS = [path.name for path in (ROOT / "official").iterdir() if (path / "__init__.py").exists()]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in ((prefix + alias.name).split(".") for alias in node.names):
                assert name[0] not in ("models", "utils"), f"{path} imports top-level {name[0]}"
                yield from name[1:2] if name[0] == "official" else ()


def test_imports_point_one_way():
    assert {"models", "utils", "resnet"} <= set(PARTS)
    for part in PARTS:
        allowed = {part} if part in ("models", "utils") else {part, "models", "utils"}
        for path in (ROOT / "official" / part).rglob("*.py"):
            assert set(imported_parts(path)) & set(PARTS) <= allowed, path
