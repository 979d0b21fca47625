"""Python's imports point one way and form no cycle, with those in functions and for type checkers."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: A module is in the layer of the longest name that it starts with, and may import no later layer.
LAYERS = (
    ("_torch.compat", "_core"),
    ("_runtime",),
    ("sparse._",),
    ("_spec", "spec"),
    ("_torch",),
    ("_jit",),
    ("_harness",),
    ("_tools",),
    ("_ops", "sparse._pruned"),
    ("_models", "_pruning", "_tvm", "sparse._optimize"),
    ("", "sparse", "testing", "tvm"),
    ("_cli", "__main__"),
)


def modules():
    for folder, package in ((ROOT / "python/opsmith", ()), (ROOT / "ops", ("_ops",))):
        for path in folder.rglob("*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            if "templates" not in parts and parts[0] != "_ops":
                yield ".".join(part for part in (*package, *parts) if part != "__init__"), path


MODULES = dict(modules())


def imports_of(name):
    path = MODULES[name]
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            named = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, ["opsmith" * bool(node.level), package * node.level, node.module]))
            named = [f"{source}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, _, inside in (each.partition(".") for each in named):
            if top == "opsmith":
                yield inside if inside in (*MODULES, "_core") else inside.rpartition(".")[0]


IMPORTS = {name: set(imports_of(name)) - {name} for name in MODULES}


def layer_of(name):
    return max(
        (len(start), place) for place, layer in enumerate(LAYERS) for start in layer if name.startswith(start)
    )[1]


def test_imports_point_down():
    assert len(IMPORTS) > 100
    upward = [
        (name, other) for name in IMPORTS for other in IMPORTS[name] if layer_of(other) > layer_of(name)
    ]
    assert not upward


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= MODULES.keys()


def test_only_the_tools_import_a_familys_spec():
    assert not [
        name for name in IMPORTS if any(x.startswith("_ops.") and x.endswith(".spec") for x in IMPORTS[name])
    ]
