"""Reads a Case from text, which is the inverse of `str(case)`."""

import contextlib
import inspect
import math
import re
from dataclasses import replace
from typing import Any, cast, get_args
from urllib.parse import unquote

import torch

from opsmith._runtime.native import core
from opsmith._runtime.random import Distribution
from opsmith._spec.case import Built, Case, SameAs, sparse, tensor
from opsmith._spec.discovery import Spec
from opsmith._spec.operand import INDEX_RANGES, Operand, torch_dtype

_LAYOUTS = ("transposed", "channels_last", "sliced", "padded", "offset", "broadcast", "strided")
_SHORT = {"t": "transposed", "T": "transposed", "cl": "channels_last"}


def parse_case(text: str, operator: core.Operator | None, spec: Spec | None = None) -> Case:
    """Reads `a=64x32:transposed,b=32x16,precision=tf32`. Unnamed shapes go to the inputs in order."""
    if named := re.fullmatch(r"(.+) ((?:b?float|u?int|complex)\d\w*|bool)", text):  # as `bench` names it
        return parse_case(named[1], operator, spec).only(named[2])
    if known := [case for case in (spec.cases if spec else ()) if str(case) == text]:
        return Case(**known[0].given)  # Some have arguments that no text can describe.
    try:
        return _parse(text, operator, spec)
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"--shape is {text!r}: {error}") from None


def _parse(text: str, operator: core.Operator | None, spec: Spec | None) -> Case:
    parameters = operator.parameters if operator else []
    kinds = {parameter["name"]: parameter["kind"] for parameter in parameters} or _kinds_in(spec)
    unnamed: list[str] = []
    given: dict[str, Any] = {}
    prepared = [name for name, kind in kinds.items() if kind == "prepared"]
    for item in _items(text):
        if item.startswith("matrix=") and "matrix" not in kinds:  # --matrix gives this form.
            if not prepared:
                raise ValueError("the operator takes no sparse matrix")
            item = item.replace("matrix", prepared[0], 1)
        if not (named := re.fullmatch(r"(\w+)=(.*)", item)):
            unnamed.append(item)
        elif named[1] not in kinds:
            raise ValueError(f"there is no parameter {named[1]}, only {', '.join(kinds)}")
        elif named[1] in given:
            raise ValueError(f"{named[1]} is given twice")
        else:
            given[named[1]] = _value(named[1], named[2], kinds)

    free = [name for name, kind in kinds.items() if kind == "input" and name not in given]
    needed = [p["name"] for p in parameters if p["required"] and p["name"] in free]
    several = len(needed if operator else free) > 1
    bare = len(unnamed) == 1 and ":" not in unnamed[0] and (several or (prepared and "x" not in unnamed[0]))
    if spec and spec.from_sizes and bare:
        sizes = _integers(unnamed[0])
        signature = inspect.signature(spec.from_sizes)
        if missing := [name for name in prepared if name in signature.parameters and name not in given]:
            raise ValueError(f"it has no matrix for {missing[0]}: give --matrix FILE")
        matrices = {name: given[name] for name in prepared if name in signature.parameters}
        try:
            signature.bind(*sizes, **matrices)
        except TypeError:
            form = "x".join(name.upper() for name in signature.parameters if name not in matrices)
            raise ValueError(f"give {form}, or a shape for each of {', '.join(needed)}") from None
        return spec.from_sizes(*sizes, **matrices).replace(**given)
    if len(unnamed) > len(free):
        raise ValueError(f"it has {len(unnamed)} unnamed shapes for the inputs {', '.join(free) or '(none)'}")
    given |= {name: _operand(item) for name, item in zip(free, unnamed, strict=False)}
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"it has no shape for {', '.join(missing)}")
    if spec and not operator:
        given = {name: _with_example(name, value, spec) for name, value in given.items()}
    return Case(**{name: given[name] for name in kinds if name in given})


def _with_example(name: str, value: object, spec: Spec) -> object:
    """Text can't hold a user's own values, so they come from the spec's operand of that name."""
    if not isinstance(value, Operand):
        return value
    known = [x for case in spec.cases if isinstance(x := case.given.get(name), Operand) and x._example]
    known = [x for x in known if len(x.shape) == len(value.shape) and 0 not in x.shape]
    nearest = min(known, key=lambda x: abs(math.prod(x.shape) - math.prod(value.shape)), default=value)
    return replace(value, _example=nearest._example)


def _kinds_in(spec: Spec | None) -> dict[str, str]:
    """A spec that has no operator shows its parameters only through its cases."""
    kinds = {Operand: "input", SameAs: "output", Built: "prepared", torch.dtype: "dtype", bool: "flag"}
    given = [item for case in (spec.cases if spec else ()) for item in case.given.items()]
    if spec and not given:  # Then a parameter is a tensor, unless its default or annotation says otherwise.
        for name, each in inspect.signature(spec.reference).parameters.items():
            is_option = each.default not in (None, each.empty) or each.annotation in (int, float)
            given.append((name, each.default if is_option else tensor()))
    return {name: "choice" if isinstance(x, str) else kinds.get(type(x), "integers") for name, x in given}


def _items(text: str) -> list[str]:
    text = re.sub(r"[\[(]([\d\s,]*)[\])]", lambda m: "x".join(re.findall(r"\d+", m[1])) or "scalar", text)
    text = text.replace("×", "x")
    if not re.search(r"\dx\d|=", text):  # Commas part the sizes, as in 4,128,32@32,128.
        text = re.sub(r"(?<=\d),\s*(?=\d)", "x", text)
    return [item for item in re.split(r"[\s,;@]+", text) if item]


def _value(name: str, text: str, kinds: dict[str, str]) -> object:
    kind = kinds[name]
    if kind == "output" and text.lower() == "true":  # This asks for an output that is saved for backward.
        return True
    if kind in ("input", "output"):
        return SameAs(text) if text in kinds else _operand(text)
    if kind == "prepared":
        return sparse(unquote(text, errors="surrogateescape"))
    if kind == "dtype":
        return torch_dtype(text)
    if kind == "flag":
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{name} is {text!r}, but must be true or false")
        return text.lower() == "true"
    if kind == "integers" and "x" in text:
        return _integers(text)
    return _number(text)  # The operator validates it, even if it is a word.


def _number(text: str) -> Any:
    for read in (int, float, complex):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def _integers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"-?[0-9]+(x-?[0-9]+)*", text):
        raise ValueError(f"{text!r} isn't a list of sizes, such as 4x128x32")
    return tuple(map(int, text.split("x")))


def _operand(text: str) -> Operand:
    sizes, *modifiers = text.split(":")
    operand = tensor() if sizes == "scalar" else tensor(*_integers(sizes))
    for modifier in modifiers:
        word, _, value = modifier.partition("=")
        word = _SHORT.get(word, word)
        if word in _LAYOUTS or word in INDEX_RANGES:
            operand = getattr(operand, word)(*(_integers(value) if value else ()))
        elif word in get_args(Distribution):
            operand = operand.filled(cast(Distribution, word))
        elif operand._values and value:
            distribution, parameters = operand._values
            operand = operand.filled(distribution, **{**dict(parameters), word: _number(value)})
        else:
            try:
                operand = replace(operand, dtype=torch_dtype(modifier))
            except ValueError:
                choices = ", ".join(_LAYOUTS)
                raise ValueError(f"{modifier!r} isn't a dtype, a distribution or one of {choices}") from None
    return operand
