"""Loads an extension's library, and finds the function that a user names in it."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opsmith._harness.foreign import parameters
from opsmith._harness.foreign.adapting import adapted
from opsmith._harness.foreign.extension import library_of
from opsmith._harness.foreign.formats import code_of, is_extension, sources_of, split_name
from opsmith._harness.foreign.found import Foreign
from opsmith._harness.foreign.functions import with_reference
from opsmith._harness.foreign.listing import reference_beside
from opsmith._harness.foreign.toolkit import digest_of
from opsmith._jit.options import BuildOptions
from opsmith._jit.recipe import SOURCE_SUFFIXES
from opsmith._runtime.native import core
from opsmith._spec.discovery import Spec, spec_of
from opsmith._torch import compat

Exports = dict[str, Callable[..., Any]]

_HAS_CPU_PATH = re.compile(r"\bis_cpu\b|\bkCPU\b|,\s*CPU\s*,|\bif\b[^;{\n]*\bis_cuda\b(?![^;]*\bthrow\b)")
#: Each library's functions. A library can't be unloaded.
_LOADED: dict[Path, Exports] = {}


def find(target: str, like: object, examples: object, device: str, build: BuildOptions) -> Foreign:
    source, name = split_name(target)
    if not source.exists():
        if not name and source.suffix not in SOURCE_SUFFIXES:
            raise ValueError(f"{target!r} names no Python object: with --like it must be FILE.py:FUNCTION")
        raise FileNotFoundError(f"{source} doesn't exist")
    if not is_extension(source):
        raise ValueError(
            f"{source} is no PyTorch extension: it must have PYBIND11_MODULE or TORCH_LIBRARY, and no header "
            "of Opsmith's. If the bindings are in another file, name the folder"
        )
    if like is None and (like := reference_beside(source)) is None:
        place = source / "reference.py" if source.is_dir() else source.with_suffix(".py")
        raise ValueError(
            f"{source} is a PyTorch extension, so it needs a reference: give --like an operator or "
            f"FILE.py:REFERENCE, or define `reference` and `examples` in {place}"
        )
    # A mistake in the reference shows now, and not after a minute of compiling.
    found = with_reference(name, print, str(like) if isinstance(like, Path) else like, examples, {})
    library, code = library_of(source, build), "\n".join(map(code_of, sources_of(source)))
    expect_device(source, code, device)
    name, function = chosen(exports_of(library, source, code), name, source)
    spec = spec_of(found.like) if isinstance(found.like, core.Operator) else found.like
    reference = spec.reference if isinstance(spec, Spec) else spec
    function = adapted(function, parameters.of(function, name, code), reference, found.examples)
    return replace(found, name=name, function=function, library=library)


def expect_device(source: Path, code: str, device: str) -> None:
    """A kernel that is launched on the CPU's memory often fails silently, which would look like a fault."""
    if device == "cpu" and "__global__" in code and not _HAS_CPU_PATH.search(code):
        lacking = "" if core.gpus() else ", and this machine has none"
        raise ValueError(f"{source} builds, but has only CUDA kernels, so it needs a GPU{lacking}")


def exports_of(library: Path, source: Path, code: str) -> Exports:
    """Returns the module's functions by name, and the operators as NAMESPACE::NAME."""
    if library not in _LOADED:
        before = set(compat.operator_names())
        _expect_unregistered(library, source, code, before)
        try:
            functions = _imported(library)
        except (ImportError, OSError) as error:
            raise ValueError(_why_not_loaded(source, str(error.__cause__ or error))) from None
        for name in sorted(set(compat.operator_names()) - before):
            namespace, operator, overload = re.split(r"::|\.", f"{name}.default")[:3]
            functions[name] = getattr(getattr(getattr(torch.ops, namespace), operator), overload)
        _LOADED[library] = functions
    return _LOADED[library]


def chosen(functions: Exports, name: str, source: Path) -> tuple[str, Callable[..., Any]]:
    """A name needs its namespace or its overload only if it is ambiguous without."""
    short = {key: key.rpartition("::")[2] for key in functions}
    found = [key for key in functions if name == key] or [key for key in functions if name == short[key]]
    found = found or [key for key in functions if name in ("", short[key].partition(".")[0])]
    if len(found) == 1:
        return short[found[0]], functions[found[0]]
    if not functions:
        raise ValueError(f"{source} builds, but exports no function")
    distinct = len(set(short.values())) == len(short)
    names = ", ".join(short[key] if distinct else key for key in found or functions)
    if not found:
        raise ValueError(f"{source} has no function {name}, only {names}")
    raise ValueError(f"{source} has several functions, so name one as {source}:FUNCTION: {names}")


def _imported(library: Path) -> Exports:
    """The module's name is in its entry point, since the source may have fixed it."""
    if not (entry := re.search(rb"\0PyInit_(\w+)\0", library.read_bytes())):
        torch.ops.load_library(str(library))
        return {}
    # pybind11 remembers modules by their full names, and two extensions may have the same last one.
    name = f"_opsmith_{digest_of(library)}.{entry[1].decode()}"
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    public = {key: value for key, value in vars(module).items() if not key.startswith("__")}
    return {key: value for key, value in public.items() if callable(value) and not isinstance(value, type)}


def _expect_unregistered(library: Path, source: Path, code: str, operators: set[str]) -> None:
    """PyTorch ends the process if a library registers a namespace or an operator for a second time."""
    owned = set(re.findall(r"TORCH_LIBRARY(?:_EXPAND)?\s*\(\s*(\w+)", code))
    # A macro may hide the namespace, but an earlier version of the library shows it.
    versions = [functions for other, functions in _LOADED.items() if other.parent == library.parent]
    owned |= {name.partition("::")[0] for functions in versions for name in functions if "::" in name}
    extended = set(re.findall(r"TORCH_LIBRARY_FRAGMENT\s*\(\s*(\w+)", code))
    defined = set(re.findall(r'\bdef\s*\(\s*"([\w.]+)', code))
    for namespace, _, name in (each.partition("::") for each in sorted(operators)):
        if namespace in owned or (namespace in extended and name in defined):
            raise ValueError(
                f"{source} registers torch.ops.{namespace}, which this process has already, perhaps from "
                "another build. PyTorch can't replace it, so use a new process"
            )


def _why_not_loaded(source: Path, message: str) -> str:
    if symbol := re.search(r"undefined symbol: (\w+)", message):
        name = compat.demangle(symbol[1]) if symbol[1].startswith("_Z") else symbol[1]
        return (
            f"{source} builds, but nothing defines {name}. If another source does, name the folder that has "
            "both. If a library does, add --link-flag=-lNAME"
        )
    return f"{source} builds, but can't be loaded: {message}"
