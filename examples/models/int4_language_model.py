"""Runs a pretrained language model with int4 weights, and prints its loss on real text beside the original's.

Usage: python examples/models/int4_language_model.py [--model NAME_OR_FOLDER] [--text FILE] [--tokens N]
It needs transformers. The default text is from the Python language reference, which comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn

import opsmith


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, group: int) -> None:
        super().__init__()
        self.weight, self.bias = opsmith.quantize(weight, "int4", block=(1, group)), bias

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = opsmith.linear(x, self.weight, self.bias)
        return result


def quantize_layers(model: nn.Module, group: int) -> tuple[int, int]:
    """Gives the bytes of the weights that it replaced, before and after."""
    before = after = 0
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear | transformers.Conv1D):  # GPT-2's Conv1D stores the transpose.
            weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
            model.set_submodule(name, packed := QuantizedLinear(weight, layer.bias, group))
            before, after = before + weight.nbytes, after + packed.weight.nbytes
    return before, after


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--group", type=int, default=32, help="the weights that share a scale")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    text = options.text.read_text(encoding="utf-8") if options.text else topics["objects"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor([tokenizer(text)["input_ids"][: options.tokens]], device=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)

    original = model(tokens, labels=tokens).loss
    before, after = quantize_layers(
        model.base_model, options.group
    )  # The head shares the embedding's weight.
    print(f"{options.model}, on {tokens.numel()} tokens")
    print(f"original: loss {original:.3f}, layers of {before / 1e6:.0f} MB")
    print(f"int4:     loss {model(tokens, labels=tokens).loss:.3f}, layers of {after / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
