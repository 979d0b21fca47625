"""PyTorch's private names are all in one module, and each of them exists."""

import re
from pathlib import Path

import pytest
import torch

from opsmith._runtime.native import core
from opsmith._torch import compat, dispatch

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: path.read_text()
    for folder in ("python", "ops")
    for path in (ROOT / folder).rglob("*.py")
    if path.name != "compat.py" and "_ops" not in path.parts
}
NAMES = [name for names in compat.PRIVATE.values() for name in names]


@pytest.mark.parametrize("name", NAMES)
def test_each_name_exists_and_is_used(name):
    assert getattr(compat, name) is not None
    bindings = (ROOT / "bindings/torch_dispatch.cpp").read_text()
    assert any(f"compat.{name}" in text for text in SOURCES.values()) or f'"{name}"' in bindings


def test_no_other_module_has_one():
    private = re.compile(r"(?<![\w.])torch(?!\.ops\.opsmith)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _")
    assert not [f"{path}: {found[0]}" for path, text in SOURCES.items() for found in private.finditer(text)]


def test_the_engine_can_read_the_dispatch_keys():
    assert dispatch.can_read_dispatch_keys()
    assert core.dispatch_key_words() == (0, 0)
    with torch.autocast("cpu"):
        assert dispatch.can_read_dispatch_keys()
        assert any(core.dispatch_key_words())


@pytest.mark.parametrize("words", [(), (0, 0), (1, 2)])
def test_words_that_dont_follow_the_keys_are_not_trusted(monkeypatch, words):
    monkeypatch.setattr(core, "dispatch_key_words", lambda: words)
    assert not dispatch.can_read_dispatch_keys()
