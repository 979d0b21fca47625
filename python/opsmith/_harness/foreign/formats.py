"""Tells the formats apart by their names and text. Nothing is run."""

import os
import re
from pathlib import Path

from opsmith._jit.recipe import SOURCE_SUFFIXES, StrPath
from opsmith._runtime.files import decode, read_bytes

_SOURCE_FOLDERS = ("csrc", "kernels", "src")
_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_BINDING = re.compile(r"\b(PYBIND11_MODULE|(STABLE_)?TORCH_LIBRARY(_EXPAND|_FRAGMENT)?)\s*\(")
_INCLUDES_OPSMITH = re.compile(r'#\s*include\s*[<"]opsmith/')
_SOLUTION_KEY = re.compile(r'"(entry_point|sources)"\s*:')


def split_name(target: str) -> tuple[Path, str]:
    """Parts PATH:FUNCTION. The function may be left out, or be NAMESPACE::NAME.OVERLOAD."""
    parts = re.fullmatch(r"(.+?):((?:\w+::)?\w+(?:\.\w+)?)", target)
    if parts and not os.access(target, os.F_OK):
        return Path(parts[1]).expanduser(), parts[2]
    return Path(target).expanduser(), ""


def sources_of(path: Path) -> list[Path]:
    """Lists a file, or the sources in a folder and anywhere under its csrc/, kernels/ and src/."""
    files = [path]
    if path.is_dir():
        files = [*path.iterdir(), *(file for name in _SOURCE_FOLDERS for file in path.glob(f"{name}/**/*"))]
        files = [file for file in files if not re.search(r"(^|/)\.", str(file.relative_to(path)))]
    return sorted(file for file in files if file.suffix in SOURCE_SUFFIXES and file.is_file())


def code_of(source: Path) -> str:
    """Returns C++ without its comments."""
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", decode(read_bytes(source)))


def has_bindings(source: Path) -> bool:
    return bool(_BINDING.search(code_of(source)))


def is_operator(path: StrPath) -> bool:
    """Whether a file or a folder is a source for `opsmith.load`."""
    return any(_INCLUDES_OPSMITH.search(code_of(file)) for file in sources_of(Path(path).expanduser()))


def is_extension(path: StrPath) -> bool:
    """Whether a file or a folder is the source of a PyTorch extension."""
    return any(map(has_bindings, sources_of(Path(path).expanduser()))) and not is_operator(path)


def names_extension(target: str) -> bool:
    """Whether the target is an extension's source, or any source with a function's name."""
    path, name = split_name(target)
    return bool(name and (path.suffix in SOURCE_SUFFIXES or path.is_dir())) or is_extension(path)


def solutions_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("*.json")) if file.is_file() and is_solution(file)]


def is_solution(path: StrPath) -> bool:
    """Whether a file is a FlashInfer-Bench solution, even a damaged one, or a folder holds one."""
    if (path := Path(path).expanduser()).is_dir():
        return bool(solutions_in(path))
    return path.suffix == ".json" and path.is_file() and bool(_SOLUTION_KEY.search(decode(read_bytes(path))))


def is_foreign(target: str) -> bool:
    """Whether a path is in any of the formats. A JSON file can be no other kind of target."""
    if target.endswith((".py", ".json")) or ".py:" in target:
        return True
    return names_extension(target) or (is_solution(target) and not is_operator(target))
