"""Pretrained models that are pruned by magnitude give the masked models' outputs at every stage.

To save time, the language models keep one layer and part of their vocabulary, the ResNet keeps two stages,
and each is pruned in two of the four ways. With OPSMITH_ALL_MODELS=1 they are whole, and pruned in all.
"""

import copy
import functools
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

import opsmith as ops

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

WHOLE = os.environ.get("OPSMITH_ALL_MODELS") == "1"
NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "resnet18": "timm/resnet18.a1_in1k",
}
HEAD = 64


@functools.lru_cache(1)
def pretrained(name):
    try:
        if name == "resnet18":
            model = timm.create_model(f"hf_hub:{NAMES[name]}", pretrained=True).eval()
        else:
            model = transformers.AutoModel.from_pretrained(NAMES[name]).eval()
    except OSError as error:
        pytest.skip(f"{NAMES[name]} can't be downloaded: {error}")
    if not WHOLE and name == "resnet18":
        model.layer3 = model.layer4 = model.fc = nn.Identity().eval()
    elif not WHOLE:
        del (model.h if name == "gpt2" else model.transformer.layer)[1:]
        model.resize_token_embeddings(1100)
    return model


def inputs_for(name, rows, length):
    if name == "resnet18":
        return {"x": torch.randn(rows, 3, 8 * length, 8 * length + 8)}
    mask = torch.arange(length) < length - 2 * torch.arange(rows)[:, None]
    return {"input_ids": torch.randint(1000, 1100, (rows, length)), "attention_mask": mask.long()}


def larger(scores, share):
    return scores > scores.flatten().kthvalue(round(scores.numel() * (1 - share))).values


def unstructured(_name, weight):
    return larger(weight.abs(), 0.2)


def two_four(_name, weight):
    fours = F.pad(weight.abs(), (0, -weight.shape[1] % 4)).unflatten(1, (-1, 4))
    kept = torch.zeros_like(fours, dtype=torch.bool).scatter(2, fours.topk(2).indices, True)
    return kept.flatten(1)[:, : weight.shape[1]]


def blocks(_name, weight):
    kept = larger(F.avg_pool2d(weight.abs()[None], 32, ceil_mode=True)[0], 0.4)
    return kept.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]


def channels(name, weight):
    """Half of the filters or hidden units lose their rows, and half of the heads their columns."""
    if name.endswith(("out_lin", "attn.c_proj")):
        kept = larger(weight.square().sum(0).view(-1, HEAD).sum(1), 0.5)
        return kept.repeat_interleave(HEAD).expand(weight.shape)
    if name.endswith(("lin1", "c_fc", "conv1", "conv2", "downsample.0")):
        return larger(weight.norm(dim=1), 0.5)[:, None].expand(weight.shape)
    return None


def masked(model, pruning):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        swap = (0, 1) if isinstance(layer, transformers.Conv1D) else (0, 0)
        if isinstance(layer, nn.Linear | nn.Conv2d | transformers.Conv1D):
            weight = layer.weight.detach().transpose(*swap)
            if (mask := pruning(name, weight.flatten(1))) is not None:
                prune.custom_from_mask(layer, "weight", mask.reshape(weight.shape).transpose(*swap))
    return model


def output(model, inputs):
    result = model(**inputs)
    return result if isinstance(result, torch.Tensor) else result.last_hidden_state


@torch.no_grad()
def expect_same(model, reference, inputs):
    got, expected = output(model, inputs), output(reference, inputs)
    assert (got - expected).norm() < 1e-5 * expected.norm()


PRUNINGS = (unstructured, two_four, blocks)
CASES = [
    (name, pruning)
    for name, own in zip(NAMES, (two_four, unstructured, blocks), strict=True)
    for pruning in (*(PRUNINGS if WHOLE else [own]), channels)
]


@pytest.mark.parametrize(("name", "pruning"), CASES)
def test_a_pruned_model_gives_the_masked_ones_outputs(name, pruning, tmp_path):
    plain, path = pretrained(name), tmp_path / "model.zip"
    reference, example, inputs = masked(plain, pruning), inputs_for(name, 1, 4), inputs_for(name, 2, 6)

    frozen = ops.sparse.optimize(reference, example, frozen=True, tune=False)
    expect_same(frozen, reference, inputs)
    layers = [x for x in ops.sparse.summary(frozen).layers if x.runs != "as it did"]
    assert len(layers) >= sum(hasattr(x, "weight_mask") for x in reference.modules())
    assert sum(x.nbytes for x in layers) < 0.6 * sum(x.dense_nbytes for x in layers)
    if pruning is channels:
        assert sum(x.work * x.dense_nbytes for x in layers) < 0.55 * sum(x.dense_nbytes for x in layers)
    ops.sparse.save_model(frozen, path)
    with torch.no_grad():
        assert torch.equal(
            output(ops.sparse.load_model(plain, path, frozen=True), inputs), output(frozen, inputs)
        )
    del frozen

    fast = ops.sparse.optimize(reference, example, tune=False)
    expect_same(fast, reference, inputs)
    # A step magnifies rounding: in float32, GPT-2's own masked model ends 2e-5 from its exact result.
    fast, reference, plain = fast.double(), reference.double(), copy.deepcopy(plain).double()
    inputs = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    before = output(reference, inputs).detach()
    for model in (fast, reference):
        (output(model, inputs) - before.roll(1, -1)).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters(), 0.05 / min(norm, 1)).step()
        model.zero_grad()
    assert (output(reference, inputs) - before).norm() > 1e-3 * before.norm()
    expect_same(fast, reference, inputs)
    ops.sparse.save_model(fast, path)
    for is_frozen in (False, True):
        expect_same(ops.sparse.load_model(plain, path, frozen=is_frozen), reference, inputs)
