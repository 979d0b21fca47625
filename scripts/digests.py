"""Digests of the built-in kernels, which change when a kernel may behave differently.

Run by itself, it prints the digest of each .cu file's machine code. A refactoring that leaves those lines as
they were has changed no GPU code.
"""

import ast
import functools
import hashlib
import os
import re
import tomllib
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

from elftools.elf.elffile import ELFFile

from opsmith._runtime.native import core
from opsmith._tools.inspect import binaries

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ROOT / "benchmarks/workloads.toml"
FACTORS = ROOT / "src/dispatch/fitted_factors.inc"
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
#: The instructions, and the constants that the compiler has moved out of them.
_CODE_SECTIONS = (".text.", ".nv.constant2", ".nv.constant3")


def _digest(parts: Iterable[str | bytes]) -> str:
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


@functools.cache
def _in_tree(compiled_path: str) -> Path:
    """The compiler saw the file under whatever path the build had."""
    parts = Path(os.path.normpath(f"/{compiled_path}")).parts[1:]
    return next(path for start in range(len(parts)) if (path := ROOT.joinpath(*parts[start:])).is_file())


@functools.cache
def machine_code() -> dict[Path, str]:
    """By .cu file, for every architecture. The functions' names and their order play no part."""
    found = {}
    for fatbin in binaries.fatbins_in(binaries.ENGINE_LIBRARY):
        cubins = (ELFFile(BytesIO(cubin)) for cubin in binaries.cubins(fatbin, "all"))
        sections = (section for cubin in cubins for section in cubin.iter_sections())
        code = sorted(section.data() for section in sections if section.name.startswith(_CODE_SECTIONS))
        if code:
            found[_in_tree(binaries.source_of(fatbin))] = _digest(code)
    return found


@functools.cache
def _source(path: Path) -> str:
    """Without its comments, its docstrings and its layout."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return " ".join(_COMMENT_OR_STRING.sub(lambda found: found[1] or " ", text).split())
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body[0] = ast.Pass()
    return _spelt(tree)


def _spelt(node: object) -> str:
    """Python's own ways to print a tree, and the empty parts that it holds, differ between its releases."""
    if isinstance(node, list):
        return f"[{','.join(map(_spelt, node))}]"
    if isinstance(node, ast.JoinedStr):
        return "f" + _spelt([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_spelt(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


@functools.cache
def _direct_needs(path: Path) -> list[Path]:
    """The headers that it includes by a relative path, and the code behind a header of ops/common."""
    found = [(path.parent / name).resolve() for name in _INCLUDE.findall(path.read_text(encoding="utf-8"))]
    if path.parent == ROOT / "ops/common":
        found += [path.with_suffix(".cu"), path.with_suffix(".cpp")]
    return [each for each in found if each.is_file()]


def _with_headers(files: Iterable[Path]) -> set[Path]:
    found, pending = set(), list(files)
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += _direct_needs(path)
    return found


def _family_of(kernel: core.Kernel) -> Path:
    file = _in_tree(kernel.file)
    return next(folder for folder in file.parents if folder.parent == ROOT / "ops")


@functools.cache
def _shared_files(family: Path) -> set[Path]:
    """What serves all of its kernels: its spec, and the sources that register no kernel."""
    own = {_in_tree(k.file) for operator in core.operators() for k in operator.kernels() if not k.source}
    files = {path for path in family.rglob("*") if path.suffix in (".cpp", ".cu", ".py")}
    return {path for path in files - own if "extended" not in path.relative_to(family).parts}


def _files_of(kernel: core.Kernel) -> set[Path]:
    return _with_headers([_in_tree(kernel.file), *_shared_files(_family_of(kernel))])


def _of_files(files: Iterable[Path]) -> str:
    return _digest(sorted(_source(path) + machine_code().get(path, "") for path in files))


def of_kernel(kernel: core.Kernel) -> str:
    """Of its own file and its family's shared ones, as source and as machine code."""
    return _of_files(_files_of(kernel))


def _files_behind(operators: set[str]) -> set[Path]:
    """Those of every GPU kernel that may serve the operators, as a child plan too."""
    files: set[Path] = set()
    while True:
        kernels = [k for name in operators for k in core.find_operator(name).kernels() if not k.source]
        kernels = [kernel for kernel in kernels if kernel.device == "cuda"]
        files = files.union(*map(_files_of, kernels))
        text = "".join(_source(path) for path in files if path.suffix != ".py" and path.stem != "operators")
        named = {operator.name for operator in core.operators() if f'"{operator.name}"' in text}
        if named <= operators:
            return files
        operators = operators | named


def of_groups() -> dict[str, str]:
    """For each benchmark group, of its cases, the kernels that may run them, and what chooses among those."""
    groups = tomllib.loads(WORKLOADS.read_text(encoding="utf-8"))["groups"]
    return {
        name: _digest([repr(cases), _of_files({FACTORS} | _files_behind({c["operator"] for c in cases}))])
        for name, cases in groups.items()
    }


if __name__ == "__main__":
    for path, digest in sorted(machine_code().items()):
        print(digest, path.relative_to(ROOT))
