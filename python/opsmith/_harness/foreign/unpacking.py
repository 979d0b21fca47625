"""Writes a solution's sources to the cache, and loads its entry point from them."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from opsmith._harness.foreign import exports
from opsmith._harness.foreign.dataset import Fields
from opsmith._harness.foreign.extension import library_of
from opsmith._harness.foreign.formats import code_of, has_bindings
from opsmith._harness.foreign.functions import module_of
from opsmith._harness.foreign.toolkit import digest_of
from opsmith._jit.compiler import BuildError
from opsmith._jit.options import BuildOptions
from opsmith._jit.recipe import SOURCE_SUFFIXES
from opsmith._runtime.files import read_text, write_text
from opsmith._runtime.paths import cache_folder

_CALLS_THE_DRIVER = re.compile(r"\bcu(?!Complex|C[a-z])[A-Z]\w+\s*\(")
# PyTorch's builder defines these, and code that wasn't written for it doesn't expect them.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


def unpacked(texts: Mapping[str, str]) -> Path:
    """The folder is named by its content, so processes that write it at once agree."""
    folder = cache_folder().resolve() / "solutions" / f"sources-{digest_of(texts)}"
    for name, text in texts.items():
        if not (file := folder / name).is_file() or file.read_bytes() != text.encode(
            errors="backslashreplace"
        ):
            write_text(file, text)
    return folder


def entry_point(solution: Fields, device: str, build: BuildOptions) -> tuple[Callable[..., Any], Path | None]:
    """Returns the function, and its library if it is C++."""
    spec, texts = solution.part("spec"), _sources(solution)
    file, _, name = (entry := spec.get("entry_point", str)).partition("::")
    if not name:
        raise spec.error("entry_point", f"is {entry!r}, but must be FILE::FUNCTION")
    if (file := str(PurePosixPath(file))) not in texts:
        raise spec.error("entry_point", f"names {file}, which is not one of the sources: {', '.join(texts)}")
    folder = unpacked(texts)
    try:
        if not file.endswith(".py"):
            return _compiled(solution, folder, [folder / each for each in texts], name, device, build)
        build.expect_none(solution.file)
        sys.path.append(str(folder))
        try:
            function = getattr(module_of(folder / file), name, None)
        finally:
            sys.path.remove(str(folder))
    except (ValueError, BuildError) as error:
        message = (
            str(error).replace(f"{folder}/", f"{solution.file}/").replace(str(folder), str(solution.file))
        )
        raise (BuildError if isinstance(error, BuildError) else ValueError)(message) from None
    if not callable(function):
        raise spec.error("entry_point", f"names {name}, but {file} defines no such function")
    return function, None


def _sources(solution: Fields) -> dict[str, str]:
    """A source that has no content is the file of that name beside the solution."""
    texts: dict[str, str] = {}
    for source in solution.items("sources").parts().values():
        path = PurePosixPath(text := source.get("path", str))
        if path.is_absolute() or ".." in path.parts or not path.parts or re.search(r'[\0-\x1f"\\]', text):
            raise source.error("path", f"is {text!r}, but must be a plain path inside the solution")
        if any(path.is_relative_to(other) or PurePosixPath(other).is_relative_to(path) for other in texts):
            raise source.error("path", f"is {text!r}, which clashes with an earlier source's")
        if not source.get("content", str, default="") and (beside := solution.file.parent / path).is_file():
            texts[str(path)] = read_text(beside)
        else:
            texts[str(path)] = source.get("content", str)
    return texts


def _compiled(
    solution: Fields, folder: Path, files: list[Path], name: str, device: str, build: BuildOptions
) -> tuple[Callable[..., Any], Path]:
    """Older solutions name no binding, so the sources tell PyTorch's from TVM-FFI's."""
    options = solution.part("spec").part("compile_options", optional=True)
    code, is_torch = "\n".join(map(code_of, files)), any(map(has_bindings, files))
    # The user's flags come last, and so win. A flag in the file may be several words, as a shell parts them.
    cxx, nvcc, link = (
        " ".join(options.strings(key)).split() for key in ("cflags", "cuda_cflags", "ld_flags")
    )
    link = [flag for flag in link if flag != "-lcuda"] + ["-lcuda"] * bool(_CALLS_THE_DRIVER.search(code))
    if not is_torch:
        if "TVM_FFI" not in code:
            raise ValueError(f"{folder} has neither PYBIND11_MODULE nor TVM_FFI_DLL_EXPORT_TYPED_FUNC")
        try:
            import tvm_ffi.libinfo
        except ImportError:
            raise ValueError(f"{folder} is bound with TVM-FFI: pip install apache-tvm-ffi") from None
        cxx += ["-std=c++20", *(f"-isystem{each}" for each in tvm_ffi.libinfo.include_paths())]
        nvcc += [f"-U__CUDA_NO_{macro}__" for macro in _HALF_MACROS]
        link.append(tvm_ffi.libinfo.find_libtvm_ffi())
    build = replace(
        build,
        cxx_flags=[*cxx, *build.cxx_flags],
        nvcc_flags=[*nvcc, *build.nvcc_flags],
        link_flags=[*link, *build.link_flags],
    )
    library = library_of(folder, build, [file for file in files if file.suffix in (*SOURCE_SUFFIXES, ".c")])
    exports.expect_device(folder, code, device)
    if is_torch:
        return exports.chosen(exports.exports_of(library, folder, code), name, folder)[1], library
    if not (module := tvm_ffi.load_module(str(library))).implements_function(name):
        raise ValueError(f"{folder} exports no function {name}")
    return module[name], library
