"""Gives a command the compiler's options."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from opsmith._jit.options import BuildOptions

_OPTIONS = {
    "defines": ("-D", "NAME[=VALUE]", "Define a macro."),
    "include_paths": ("-I", "FOLDER", "Also look for headers here."),
    "nvcc_flags": ("--nvcc-flag", "FLAG", "Pass this to nvcc."),
    "cxx_flags": ("--cxx-flag", "FLAG", "Pass this to the host compiler."),
    "link_flags": ("--link-flag", "FLAG", "Pass this to the linker."),
}


def compiling(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the options in the place of the command's keyword-only parameter `build`, which gets them all."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given: dict[str, Any] = {name: arguments.pop(name) or () for name in _OPTIONS}
        command(**arguments, build=BuildOptions(_macros(given.pop("defines")), **given))

    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.name != "build"]
    for name, (flag, metavar, text) in _OPTIONS.items():
        option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Compiling (may be repeated)")
        annotation = Annotated[list[str] | None, option]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    wrapped.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped


def _macros(texts: Sequence[str]) -> dict[str, object]:
    return {name: value if equals else None for name, equals, value in (x.partition("=") for x in texts)}
