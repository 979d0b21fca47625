"""Finds every path whose content or absence affects a library.

The compiler lists only the headers that it read. A build also depends on those that it looked for and didn't
find: one earlier on the search path, or one that `__has_include` asked about.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opsmith._jit import toolchain
from opsmith._jit.recipe import Recipe
from opsmith._runtime.files import decode, read_bytes
from opsmith._runtime.native import PACKAGE_FOLDER

_QUOTED_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*"([^"\n]+)"')
# Libraries wrap `__has_include` in macros of similar names.
_PROBE = re.compile(rb'(?:has_include|HAS_INCLUDE)\w*\s*\(\s*["<]([^">\n]+)[">]')
_MACRO = re.compile(rb"#[ \t]*(?:define|if|elif)\b(?:[^\n\\]|\\.)*", re.DOTALL)
_HEADER_NAME = re.compile(rb"(?<![\w./+-])[\w./+-]+\.(?:h|hh|hpp|hxx|cuh|inc|inl|def)\b")


def dependencies(recipe: Recipe, read: set[Path]) -> list[Path]:
    """Returns the paths. `read` has the sources and the headers that the compilers read."""
    given = [flag for unit in recipe.units for flag in (*unit.host_flags, *(unit.nvcc_flags or ()))]
    given += [word for name in ("PREPEND", "APPEND") for word in os.getenv(f"NVCC_{name}_FLAGS", "").split()]
    flags, flag_files = _expanded(given)
    link_flags, link_flag_files = _expanded(recipe.link_flags)
    return sorted(
        {*read, *flag_files, *link_flag_files, *_headers(recipe, flags, read), *_linked(link_flags)}
    )


def _headers(recipe: Recipe, flags: Sequence[str], read: set[Path]) -> set[Path]:
    options = ("-I", "-iquote", "-isystem", "-idirafter", "--include-path", "--system-include")
    users = {*recipe.include_paths, *_folders(flags, options, "CPATH", "CPLUS_INCLUDE_PATH")}
    installed = {PACKAGE_FOLDER / "include", *recipe.system_includes, *toolchain.default_includes(recipe.cxx)}
    installed -= users
    searched = {form for folder in users | installed for form in (folder, folder.resolve())}
    texts = {path: path.read_bytes() for path in read if path.is_file()}
    own_texts = {path: text for path, text in texts.items() if installed.isdisjoint(path.parents)}

    found = {str(path.relative_to(each)) for path in read for each in searched.intersection(path.parents)}
    places = set(itertools.product(users, found))
    for path, text in own_texts.items():  # A name in quotes is first looked for beside the file that has it.
        places.update((path.parent, name) for name in _names(_QUOTED_INCLUDE, [text]))

    places.update((Path.cwd(), name) for name in _values(flags, ["-include", "-imacros", "--pre-include"]))

    macros = [macro for text in own_texts.values() for macro in _MACRO.findall(text)]
    macros += [os.fsencode(definition) for definition in _values(flags, ["-D"])]
    probed = _names(_PROBE, texts.values()) | _names(_HEADER_NAME, macros)
    places.update(itertools.product(users | installed | {path.parent for path in own_texts}, probed))
    paths = {_first_missing(folder / name) for folder, name in places}
    return {path for path in paths if not os.access(f"{path}/", os.F_OK)}  # The compiler skips folders.


def _names(pattern: re.Pattern[bytes], texts: Iterable[bytes]) -> set[str]:
    return {os.fsdecode(name) for text in texts for name in pattern.findall(text)}


def _first_missing(path: Path) -> Path:
    """Returns the topmost missing folder, which stands for all its files and keeps a cached load quick."""
    while not os.access(path.parent, os.F_OK):
        path = path.parent
    return path


def _linked(flags: Sequence[str]) -> Iterator[Path]:
    """Yields the archives and objects that may have been linked, and those that could shadow them."""
    yield from (Path(flag).absolute() for flag in flags if re.fullmatch(r"[^-].*\.[ao]", flag))
    folders = _folders(flags, ["-L"], "LIBRARY_PATH")
    for library in _values(flags, ["-l"]):
        names = [library[1:]] if library.startswith(":") else [f"lib{library}.so", f"lib{library}.a"]
        paths = (folder / name for folder in folders for name in names)
        yield from (path for path in paths if path.suffix == ".a" or not os.access(path, os.F_OK))


def _expanded(flags: Iterable[str]) -> tuple[list[str], list[Path]]:
    """Expands comma lists and response files. Returns the flags and those files."""
    words: list[str] = []
    for flag in flags:
        passed_on = re.fullmatch("(?:-W[pl],|-Xcompiler=|--compiler-options=)(.*)", flag)
        words += passed_on[1].split(",") if passed_on else [flag]
    files = [Path(name).absolute() for name in _values(words, ["@", "--options-file", "-optf"])]
    for file in filter(Path.is_file, files):
        words += [word.strip("\"'") for word in re.findall(r'"[^"]*"|\S+', decode(read_bytes(file)))]
    return words, files


def _values(flags: Sequence[str], options: Sequence[str]) -> Iterator[str]:
    """An option's value is joined to it, or follows `=`, or is the next flag."""
    for flag, following in itertools.pairwise([*flags, ""]):
        for option in filter(flag.startswith, options):
            yield flag.removeprefix(option).removeprefix("=") or following


def _folders(flags: Sequence[str], options: Sequence[str], *variables: str) -> set[Path]:
    names = [name for value in _values(flags, options) for name in (value, *value.split(","))]
    names += [name for variable in variables for name in os.getenv(variable, "").split(":")]
    return {Path(name).absolute() for name in names if name}
