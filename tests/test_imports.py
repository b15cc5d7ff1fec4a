"""Imports point one way, and private names of TensorFlow and Keras stay in one file.

These tests only read source code, so they import neither the product nor TensorFlow.
"""

import ast
import functools
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

from tests.helpers import ROOT

PARTS = [path.name for path in (ROOT / "official").iterdir() if (path / "__init__.py").exists()]
LAYERS = [
    ("errors", "files", "hub_files", "shipped_weights", "stored_records", "own_source", "misc"),
    ("run_record", "run_migration", "user_output"),
    ("flags", "data"),
    ("kernels",),
    ("training",),
    ("logs", "debug", "tuning", "mlperf", "export", "child_process"),
    ("run",),
    ("commands", "loaded", "check", "report", "benchmark", "sweep", "sagemaker"),
]
"""The modules and packages of official.utils, from the lowest layer to the highest."""
IMPORTS_LATE = {
    "official.__main__",  # so that listing the commands does not load TensorFlow
    "official.legacy.command",  # since importing `v1` changes TensorFlow
    "official.utils.sagemaker.command",  # since boto3 is optional
}
INTERNALS = {"official._internals", "official.legacy._removed"}
"""The second is for old programs alone, and cannot be imported beside the first."""
PRIVATE_MODULES = re.compile(
    r"(tensorflow|tf)\.(python|tsl|__internal__)\b|(tf\.|tensorflow\.)?keras\.src\b"
)
NOT_TENSORFLOWS = {"_asdict", "_fields", "_replace", "_exit", "_open_url"}
"""The first three belong to named tuples, `_exit` to os, and `_open_url` to TFDS."""
KERAS_FILES = {
    "layer": (
        *("ops/operation.py", "layers/layer.py", "layers/core/*.py", "layers/normalization/*.py"),
        *("models/*.py", "trainers/trainer.py", "backend/tensorflow/layer.py"),
    ),
    "optimizer": ("optimizers/*.py", "backend/tensorflow/optimizer.py"),
}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


def _sources():
    paths = [*(ROOT / "official").glob("*.py")]
    paths += [path for part in PARTS for path in (ROOT / "official" / part).rglob("*.py")]
    for path in sorted(paths):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        yield name.removesuffix(".__init__"), path


PATHS = dict(_sources())
"""Every file of the product, by the name of its module."""


@functools.cache
def tree_of(path):
    return ast.parse(path.read_text(), str(path))


@functools.cache
def nodes_of(tree):
    return list(ast.walk(tree))


def imported_names(tree):
    """Yields the dotted name of everything that is imported anywhere in `tree`."""
    for node in nodes_of(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "import_module":
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def imported_modules(tree):
    """Our modules that `tree` imports. `from package import module` counts only as the module."""
    found = set()
    for name in imported_names(tree):
        while name and name not in PATHS:
            name = name.rpartition(".")[0]
        found.add(name)
    return found - {""}


def imported_parts(path):
    for node in nodes_of(tree_of(path)):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
    for name in (each.split(".") for each in imported_names(tree_of(path))):
        assert name[0] not in ("models", "utils"), f"{path} imports top-level {name[0]}"
        yield from name[1:2] if name[0] == "official" else ()


def test_imports_point_one_way():
    assert {"models", "utils", "resnet"} <= set(PARTS)
    for part in PARTS:
        allowed = {part} if part in ("models", "utils") else {part, "models", "utils"}
        for path in (ROOT / "official" / part).rglob("*.py"):
            assert set(imported_parts(path)) & set(PARTS) <= allowed, path


def layer_of(module):
    """The private modules of `official` lie under every layer, and utils/__init__.py on top."""
    if module == "official" or re.fullmatch(r"official\._[a-z]\w*", module):
        return -1
    if not module.startswith("official.utils."):
        return len(LAYERS)
    found = [number for number, names in enumerate(LAYERS) if module.split(".")[2] in names]
    assert found, f"{module} is in no layer; add it to LAYERS"
    return found[0]


def test_no_file_imports_from_a_higher_layer():
    upward = [
        f"{module} imports {imported}"
        for module, path in PATHS.items()
        for imported in sorted(imported_modules(tree_of(path)))
        if layer_of(imported) > layer_of(module)
    ]
    assert not upward, "\n".join(upward)


def test_no_folder_has_more_than_fourteen_modules():
    folders = [path.parent for path in PATHS.values()]
    assert [each for each in set(folders) if folders.count(each) > 14] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside a function or under TYPE_CHECKING count too."""
    graph = {module: imported_modules(tree_of(path)) for module, path in PATHS.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_no_function_imports_a_module_of_ours():
    late = [
        f"{module}.{node.name} imports {imported}"
        for module in sorted(PATHS.keys() - IMPORTS_LATE)
        for node in nodes_of(tree_of(PATHS[module]))
        if isinstance(node, FUNCTIONS)
        for imported in imported_modules(node)
    ]
    assert not late, "\n".join(late)


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@functools.cache
def private_names_of_keras(kind):
    """The private methods and attributes in the source of Keras's layers or optimizers."""
    source = Path(importlib.util.find_spec("keras").origin).parent / "src"
    paths = (path for pattern in KERAS_FILES[kind] for path in source.glob(pattern))
    text = "".join(path.read_text() for path in paths)
    return set(re.findall(r"(?:^    def |\bself\.)(_[a-z]\w*)", text, re.M))


@functools.cache
def our_classes():
    found = {}
    for path in PATHS.values():
        for node in nodes_of(tree_of(path)):
            if isinstance(node, ast.ClassDef):
                found.setdefault(node.name, []).append(node)
    return found


def lineage(cls):
    """The class and its ancestors in our code. They are matched by name, which may add a few."""
    found = [cls]
    for each in found:
        for base in each.bases:
            name = ast.unparse(base).partition("[")[0].rpartition(".")[2]
            found += [node for node in our_classes().get(name, ()) if node not in found]
    return found


def inherited_from_keras(cls):
    """The private names that the class may have from Keras."""
    bases = [ast.unparse(base) for each in lineage(cls) for base in each.bases]
    if not any(re.match(r"(keras|layers|tf)\.", base) for base in bases):
        return set()
    is_optimizer = any("optimizer" in base.lower() for base in bases)
    return private_names_of_keras("optimizer" if is_optimizer else "layer")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(scope):
    """The names that a class or a module defines in its body, or assigns on `self`."""
    names = {each.name for each in scope.body if isinstance(each, FUNCTIONS | ast.ClassDef)}
    for statement in scope.body:
        for node in nodes_of(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                if isinstance(node, ast.Attribute) and is_self(node.value):
                    names.add(node.attr)
                elif isinstance(node, ast.Name) and not isinstance(statement, FUNCTIONS):
                    names.add(node.id)
    return names


def attribute_uses(tree):
    """Yields an object's expression and an attribute's name, also where that is a string."""
    for node in nodes_of(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield owner, name
            case ast.Call(func=function, args=[owner, ast.Constant(value=name), *_]):
                if re.search(r"(get|set|has|del)attr_*$|patch\.object$", ast.unparse(function)):
                    yield owner, name
            case ast.Subscript(value=owner, slice=ast.Constant(value=name)):
                if re.search(r"^vars\(|\.__dict__$", ast.unparse(owner)):
                    yield owner, name


def foreign_private_names(tree):
    """The private modules, attributes and methods in `tree` that our own code does not define.

    A private attribute of `self` must come from the class or from one of our ancestors of it, and
    that of any other object from the same file. Neither may have a name that Keras uses.
    """
    dotted = (ast.unparse(node) for node in nodes_of(tree) if isinstance(node, ast.Attribute))
    found = {name for name in (*imported_names(tree), *dotted) if PRIVATE_MODULES.match(name)}
    found |= {name for name in imported_names(tree) if re.match(r"(tensorflow|keras)\b.*\._", name)}
    classes = [node for node in nodes_of(tree) if isinstance(node, ast.ClassDef)]
    for cls in classes:
        used = defined_names(cls) | {name for owner, name in attribute_uses(cls) if is_self(owner)}
        ours = {name for each in lineage(cls) for name in defined_names(each)}
        ours -= inherited_from_keras(cls)
        found |= set(filter(is_private, used - ours))
    of_file = {name for cls in classes for name in defined_names(cls)}
    of_file = of_file.difference(*map(private_names_of_keras, KERAS_FILES))
    for owner, name in attribute_uses(tree):
        is_ours = is_self(owner) or ast.unparse(owner) == "official" or name in of_file
        if is_private(name) and not is_ours:
            found.add(name)
    return found - NOT_TENSORFLOWS


def test_private_names_of_tensorflow_and_keras_are_used_in_one_file():
    uses = [
        f"{module} uses {name}"
        for module in sorted(PATHS.keys() - INTERNALS)
        for name in sorted(foreign_private_names(tree_of(PATHS[module])))
    ]
    assert not uses, "\n".join([*uses, "Move these uses to official/_internals.py."])


@pytest.mark.parametrize(
    "code",
    [
        "from tensorflow.python.eager import context",
        "from tensorflow import tsl",
        "import keras.src.backend",
        "importlib.import_module('keras.src')",
        "tf.__internal__.get_enclosing_xla_context()",
        "layer._flatten_layers()",
        "strategy.extended._collective_key_base = 1",
        "getattr(context, '_rng', None)",
        "mock.patch.object(launcher, '_prefer_unique_instance_key', False)",
        "vars(optimizer)['_all_reduce_sum_gradients'] = list",
        "class A(keras.Optimizer):\n def _clip_gradients(self, gradients): ...",
        "class A(internals.Optimizer):\n def _backend_update_step(self): ...",
        "class A(keras.Layer):\n def f(self): self._trainable = False",
        "class A(tf.Module):\n def f(self): return self._name_scope",
    ],
)
def test_the_search_for_private_names_finds(code):
    assert foreign_private_names(ast.parse(code))
