"""Builds a PyTorch extension's source, unless the cache has it. PyTorch isn't imported in this process."""

import importlib.metadata
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from opsmith._harness.foreign import building
from opsmith._harness.foreign.formats import code_of, is_extension, sources_of
from opsmith._jit import toolchain
from opsmith._jit.compiler import BuildError
from opsmith._jit.load import _ATTEMPTS, _cache_for, _existing, _locked
from opsmith._jit.options import BuildOptions
from opsmith._jit.recipe import SOURCE_SUFFIXES, Recipe, StrPath, Unit, host_flags_of, names_a_gpu

__all__ = ["is_extension", "library_of"]

_USES_CUDA = re.compile(r'#\s*include\s*[<"](cuda|cublas|cudnn|cusparse|ATen/cuda/|c10/cuda/)')


def library_of(path: StrPath, build: BuildOptions, files: Sequence[Path] = ()) -> Path:
    """Returns the library of a file or a folder, without loading it. `files` replaces a folder's sources."""
    source = _existing(path)
    recipe = _recipe(source, files or sources_of(source), build)
    pytorch = importlib.metadata.distribution("torch")
    key = ascii((recipe.key(), pytorch.version, str(pytorch.locate_file("torch")), sys.version))
    cache = _cache_for(source, key)
    if found := cache.find():
        return found
    for _ in range(_ATTEMPTS):
        with _locked(cache, source) as progress:
            if found := cache.find() or building.build(recipe, key, progress, cache.publish):
                return found
    raise BuildError(f"{source} or one of its headers changed during each of {_ATTEMPTS} builds")


def _recipe(source: Path, files: Sequence[Path], build: BuildOptions) -> Recipe:
    if not files:
        raise ValueError(f"{source} has no source file ({', '.join(SOURCE_SUFFIXES)})")
    folders = [Path(folder).resolve() for folder in build.include_paths]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise FileNotFoundError(f"-I names {missing[0]}, which is not a folder")
    host = ("-O3", *host_flags_of(build.defines, _anchored(build.cxx_flags)))
    targets = [] if names_a_gpu(build.nvcc_flags) else toolchain.gpu_targets()
    nvcc = ("-lineinfo", *targets, *_anchored(build.nvcc_flags))
    with_cuda = any(file.suffix == ".cu" or _USES_CUDA.search(code_of(file)) for file in files)
    own = [source, source / "include"] if source.is_dir() else [source.parent]
    return Recipe(
        source=source,
        units=tuple(Unit(file, host, nvcc if file.suffix == ".cu" else None) for file in files),
        include_paths=(*own, *folders),
        system_includes=tuple(toolchain.system_includes(None)),
        link_flags=tuple(_anchored(build.link_flags)),
        cxx=toolchain.cxx(),
        nvcc=toolchain.nvcc() if with_cuda else None,
    )


def _anchored(flags: Sequence[str]) -> list[str]:
    """The compilers run in another folder, so the paths in flags are made absolute."""

    def anchored(flag: str) -> str:
        option, path = (flag[:2], flag[2:]) if flag.startswith(("-I", "-L")) else ("", flag)
        return f"{option}{Path(path).absolute()}" if path and Path(path).exists() else flag

    return list(map(anchored, flags))
