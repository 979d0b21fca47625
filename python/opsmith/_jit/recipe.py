"""A recipe names the sources, compilers and flags of a build: everything except the files' content."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsmith._jit import toolchain
from opsmith._runtime.files import read_bytes
from opsmith._runtime.native import PACKAGE_FOLDER

StrPath = str | os.PathLike[str]
SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx")
LIBRARY_SUFFIX = ".so"

_NVCC_FLAGS = ("-std=c++20", "-lineinfo", "--expt-relaxed-constexpr")
_NAMES_A_TARGET = re.compile(r"(-arch|-gencode|--gpu-architecture|--generate-code)\b")
_INCLUDES_FRONTEND = re.compile(rb"^\s*#\s*include\s*\S*cudnn_frontend\.h", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """A translation unit is one source file and its flags."""

    file: Path
    host_flags: tuple[str, ...]
    nvcc_flags: tuple[str, ...] | None  #: None if the C++ compiler takes it alone, which is much quicker


@dataclass(frozen=True)
class Recipe:
    source: Path
    units: tuple[Unit, ...]
    include_paths: tuple[Path, ...]  #: the operator's folder, then the user's
    system_includes: tuple[Path, ...]
    link_flags: tuple[str, ...]
    cxx: Path
    nvcc: Path | None

    def key(self) -> str:
        flags = [flag for unit in self.units for flag in (*unit.host_flags, *(unit.nvcc_flags or ()))]
        flags += self.link_flags
        # A flag may hold a relative path.
        relative = any(
            re.match(r"(-I|-L|@)[^/]|-i|--(pre-)?include|--options-file|[^-/]", flag) for flag in flags
        )
        compilers = toolchain.identity(filter(None, (self.cxx, self.nvcc)))
        return ascii((self, compilers, PACKAGE_FOLDER, Path.cwd() if relative else None))


def make_recipe(
    source: Path,
    *,
    defines: Mapping[str, object] | None = None,
    include_paths: Sequence[StrPath] = (),
    nvcc_flags: Sequence[str] = (),
    cxx_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
    cutlass: StrPath | None = None,
) -> Recipe:
    host_flags = host_flags_of(defines or {}, cxx_flags)
    units = tuple(_unit(file, host_flags, _strings("nvcc_flags", nvcc_flags)) for file in _files_of(source))
    return Recipe(
        source=source,
        units=units,
        include_paths=(source if source.is_dir() else source.parent, *folders_of(include_paths)),
        system_includes=tuple(toolchain.system_includes(Path(cutlass).resolve() if cutlass else None)),
        link_flags=(*_strings("link_flags", link_flags), *toolchain.link_arguments()),
        cxx=toolchain.cxx(),
        nvcc=toolchain.nvcc() if any(unit.nvcc_flags for unit in units) else None,
    )


def host_flags_of(defines: Mapping[str, object], cxx_flags: Sequence[str]) -> list[str]:
    return [*_define_flags(defines), *_strings("cxx_flags", cxx_flags)]


def folders_of(include_paths: Sequence[StrPath]) -> list[Path]:
    folders = [Path(folder).resolve() for folder in _strings("include_paths", include_paths)]
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(f"include_paths has {str(folder)!r}, which is not a folder")
    return folders


def names_a_gpu(nvcc_flags: Sequence[str]) -> bool:
    return any(map(_NAMES_A_TARGET.match, _strings("nvcc_flags", nvcc_flags)))


def options_file(flags: Sequence[str]) -> bytes:
    """Returns the content of a file that GCC reads these flags from."""
    return os.fsencode("\n".join(re.sub(r"""([\s'"\\])""", r"\\\1", flag) for flag in flags))


def is_loadable(path: Path) -> bool:
    """Returns whether `load` accepts a path with this name."""
    return path.is_dir() or path.suffix.lower() in SOURCE_SUFFIXES or path.suffix == LIBRARY_SUFFIX


def _files_of(source: Path) -> list[Path]:
    kinds = ", ".join(SOURCE_SUFFIXES)
    if not source.is_dir():
        if source.suffix.lower() not in SOURCE_SUFFIXES:
            raise ValueError(f"{source} can't be loaded: give a folder, or a file ending in {kinds} or .so")
        return [source]
    files = sorted(
        file
        for file in (*source.iterdir(), *source.glob("kernels/**/*"))
        if file.suffix.lower() in SOURCE_SUFFIXES and not re.search(r"(^|/)\.", str(file.relative_to(source)))
    )
    if not files:
        raise ValueError(f"{source} has no source file ({kinds}), and nor does a kernels/ folder in it")
    return files


def _unit(file: Path, host_flags: list[str], nvcc_flags: list[str]) -> Unit:
    text = read_bytes(file)
    if b"\0" in text[:64]:
        raise ValueError(f"{file} is in UTF-16 or UTF-32, which compilers can't read: save it as UTF-8")
    # cudnn-frontend's headers take minutes to optimise, and nothing in them is hot.
    optimisation = "-O0" if _INCLUDES_FRONTEND.search(text) else "-O3"
    # With its assertions on, CUTLASS's WGMMA instructions are serialised.
    host = (optimisation, "-DNDEBUG", "-fPIC", "-fvisibility=hidden", *host_flags)
    if file.suffix.lower() != ".cu":
        return Unit(file, ("-std=c++20", *host), None)
    if names_a_gpu(nvcc_flags):
        targets = []
    else:
        targets = [toolchain.HOPPER] if "hopper" in file.name else toolchain.gpu_targets()
    return Unit(file, host, (*_NVCC_FLAGS, *targets, *nvcc_flags))


def _define_flags(defines: Mapping[str, object]) -> list[str]:
    if not isinstance(defines, Mapping):
        raise TypeError(f"defines is {defines!r}, but must be a mapping, such as {{'TILE': 128}}")
    flags = []
    for name, value in defines.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"defines has the name {name!r}, which is not an identifier")
        if "\n" in str(value):
            raise ValueError(f"defines gives {name} the value {value!r}, but a macro is one line")
        flags.append(
            f"-D{name}" if value is None else f"-D{name}={int(value) if isinstance(value, bool) else value}"
        )
    return flags


def _strings(parameter: str, values: Sequence[StrPath]) -> list[str]:
    if not isinstance(values, list | tuple) or not all(isinstance(v, str | os.PathLike) for v in values):
        raise TypeError(f"{parameter} is {values!r}, but must be a list of strings")
    return [os.fspath(value) for value in values]
