"""Reads the parameters of an extension's function, from its schema, or its docstring and its source."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from opsmith._torch import compat


@dataclass(frozen=True)
class Parameter:
    name: str  #: empty if nothing says
    is_tensor: bool
    is_writable: bool
    takes_none: bool = False
    has_default: bool = False
    keyword_only: bool = False


@dataclass(frozen=True)
class Prototype:
    parameters: list[Parameter]
    returns: bool


def of(function: Callable[..., Any], name: str, code: str) -> Prototype | None:
    """Returns None for a function with overloads, or with no signature."""
    if isinstance(function, compat.OpOverload):
        return _from_schema(function._schema)
    line = re.match(r"\w+\((.*)\) -> (.*)", function.__doc__ or "")
    if not line or "*args" in line[1]:
        return None
    parameters, keyword_only = [], False
    for text in _split(line[1]):
        keyword_only |= text == "*"
        if parts := re.fullmatch(r"(\w+): (.*?)( = .*)?", text):
            is_tensor = bool(re.fullmatch(r"(\S*Optional\[)?[\w.:]*Tensor(\]| \| None)?", parts[2]))
            takes_none = bool(re.search(r"None|Optional", parts[2]))
            own = "" if re.fullmatch(r"arg\d+", parts[1]) else parts[1]
            parameters.append(Parameter(own, is_tensor, is_tensor, takes_none, bool(parts[3]), keyword_only))
    if declared := _declared(name, code, len(parameters)):
        parameters = [_as_declared(*pair) for pair in zip(parameters, declared, strict=True)]
    return Prototype(parameters, line[2] != "None")


def _from_schema(schema: Any) -> Prototype:
    tensors = [str(each.type) in ("Tensor", "Optional[Tensor]") for each in schema.arguments]
    written = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]
    parameters = [
        Parameter(
            "" if re.fullmatch(r"_\d+", each.name) else each.name,  # PyTorch inferred this schema.
            is_tensor,
            is_tensor and (is_written or not any(written)),  # Not every schema marks what it writes.
            str(each.type).startswith("Optional"),
            each.has_default_value(),
            each.kwarg_only,
        )
        for each, is_tensor, is_written in zip(schema.arguments, tensors, written, strict=True)
    ]
    return Prototype(parameters, bool(schema.returns))


def _declared(name: str, code: str, count: int) -> list[str]:
    """Finds the C++ parameters of the function or the lambda that `m.def` binds to this name."""
    if not (bound := re.search(rf'\bdef\s*\(\s*"{re.escape(name)}"\s*,\s*(\[[^\]]*\]|[^,;]+)', code)):
        return []
    if bound[1].startswith("["):
        lists = re.findall(r"\A\s*\(([^{;]*)\)", code[bound.end() :])
    else:
        symbol = "".join(re.findall(r"\w+", bound[1].partition("<")[0])[-1:])
        lists = re.findall(rf"[\w&>]\s+&?{symbol}\s*\(([^{{;]*)\)\s*[{{;]", code)
    found = [each for each in map(_split, lists) if len(each) == count and "Tensor" in "".join(each)]
    return max(found, key=lambda each: len("".join(each)), default=[])  # A declaration may omit the names.


def _as_declared(parameter: Parameter, text: str) -> Parameter:
    text = text.partition("=")[0].strip()
    name = re.search(r"[\w>](?:\s*[&*]\s*|\s+)(\w+)$", re.sub(r"\bconst\b", "", text).strip())
    return replace(
        parameter,
        name=parameter.name or (name[1] if name else ""),
        is_writable=parameter.is_writable and not re.search(r"\bconst\b", text),
    )


def _split(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([<") - (character in ")]>")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]
