"""Pretrained models through the backend. Their weights come from huggingface.co, or its local cache."""

import re
import runpy
from pathlib import Path

import pytest
import torch


def downloaded(load):
    try:
        return load().eval()
    except OSError as error:
        pytest.skip(f"the weights can't be had: {type(error).__name__}")


@torch.no_grad()
def expect_pytorchs_outputs(function, x, counting, calls):
    theirs = function(x)
    with counting() as mode:
        ours = torch.compile(function, backend="opsmith", fullgraph=True)(x)
    assert {name: n for name, n in mode.counts.items() if name.startswith("opsmith.")} == calls
    print(f"largest difference {(ours - theirs).abs().max():.2g}, in outputs up to {theirs.abs().max():.3g}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())
    assert torch.equal(ours.argmax(-1), theirs.argmax(-1))


def test_gpt2(counting):
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    model = downloaded(lambda: transformers.AutoModelForCausalLM.from_pretrained(name))
    tokens = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290]])  # The capital of France is Paris, and
    calls = {"opsmith.linear": 48, "opsmith.matmul": 1}
    expect_pytorchs_outputs(lambda x: model(x, use_cache=False).logits, tokens, counting, calls)


def test_resnet18(counting):
    timm = pytest.importorskip("timm")
    model = downloaded(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True))
    calls = {"opsmith._scaled_conv": 9, "opsmith.conv": 11, "opsmith.linear": 1}
    expect_pytorchs_outputs(model, torch.randn(1, 3, 96, 96), counting, calls)


def test_the_int4_example_keeps_a_language_models_loss(monkeypatch, capsys):
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    downloaded(lambda: transformers.AutoModelForCausalLM.from_pretrained(name))
    monkeypatch.setattr("sys.argv", ["", "--model", name, "--tokens", "64"])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/models/int4_language_model.py"), run_name="__main__"
    )
    original, int4 = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert 0 < abs(int4 - original) < 0.3
