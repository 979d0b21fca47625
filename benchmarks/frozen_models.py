"""What the benchmarks of pruned models share. Each runs a model eagerly, and compiled."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from whole_models import cast

import opsmith
from opsmith._harness.turns import aside

WAYS = ("eager", "compiled")


class Encoder(nn.Module):
    def __init__(self, name: str, layers: int) -> None:
        super().__init__()
        import transformers
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        # Under its own name it would be given a mask when traced, and so leave the fused attention kernel.
        transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
        config = getattr(transformers, f"{name}Config")(
            num_hidden_layers=layers, attn_implementation="unmasked"
        )
        self.model = getattr(transformers, f"{name}Model")(config)

    def forward(self, x: Tensor) -> Any:
        return self.model(x).last_hidden_state


def bert(small: bool) -> tuple[nn.Module, Tensor]:
    return Encoder("Bert", 1 if small else 12), torch.randint(30000, (1, 8) if small else (32, 512))


def with_trained_statistics(model: nn.Module, x: Tensor, masks: Mapping[str, Tensor]) -> nn.Module:
    """Returns the model in bfloat16 and evaluation mode, with the masks applied."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, and trained ones aren't
            nn.init.normal_(parameter, std=0.02)
        if name in masks:
            parameter.data *= masks[name]
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        torch.optim.swa_utils.update_bn([x], model)
    return model.bfloat16().eval()


def frozen(model: nn.Module, x: Tensor, masks: Mapping[str, Any], small: bool) -> nn.Module:
    """One example is enough to propagate, but the whole batch is what is tuned for."""
    with aside():
        ours = opsmith.sparse.optimize(model, x[:1], masks, frozen=True, tune=False)
    with opsmith.tuning(not small):
        ours(x)
    return ours


def both_ways(models: Mapping[str, nn.Module], x: Tensor, small: bool) -> dict[str, Callable[[], Any]]:
    compiler: dict[str, Any] = {"backend": "eager"} if small else {"mode": "reduce-overhead"}
    steps: dict[str, Callable[[], Any]] = {}
    for kind, model in models.items():
        steps[f"{kind} eager"] = partial(model, x)
        steps[f"{kind} compiled"] = partial(torch.compile(model, **compiler), x)
    with opsmith.tuning(not small):  # for the layers that the compiler fuses with an activation
        steps["pruned compiled"]()
    return steps


def error_over_eagers(masked: nn.Module, x: Tensor, steps: Mapping[str, Callable[[], Any]]) -> float:
    truth = copy.deepcopy(masked).float()(cast(x, torch.float32))
    # The third call of a compiled model is the first to replay its CUDA graph.
    errors = {key: float((step() - truth).norm()) for key, step in steps.items() for _ in range(3)}
    return max(errors[f"pruned {way}"] for way in WAYS) / float((masked(x) - truth).norm())


def speedup(milliseconds: Mapping[str, float]) -> str:
    """Compares the faster way of the dense model with the faster way of the pruned one."""
    dense, pruned = (min(milliseconds[f"{kind} {way}"] for way in WAYS) for kind in ("dense", "pruned"))
    return f"{dense / pruned:.2f}×"
