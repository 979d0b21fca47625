"""Saves the four linear layers of one block of pretrained GPT-2, with their inputs on real text.

Usage: python tests/ops/gpt2_block.py FOLDER. It needs `transformers`, and downloads the model from
huggingface.co. tests/ops/test_real_data.py reads the file from the folder that OPSMITH_DATA names.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "openai-community/gpt2"
BLOCK = 2  # the one whose activations have GPT-2's largest outliers
TOKENS = 256

model = AutoModel.from_pretrained(MODEL).eval()
text = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=TOKENS)
layers: dict[str, list[torch.Tensor]] = {}
for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):

    def keep(layer: Any, inputs: tuple[torch.Tensor, ...], name: str = name) -> None:
        tensors = (inputs[0], layer.weight.T, layer.bias)
        layers[name] = [tensor.detach().half().contiguous() for tensor in tensors]

    model.h[BLOCK].get_submodule(name).register_forward_pre_hook(keep)
with torch.no_grad():
    model(**tokens)

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.save(layers, folder / "gpt2-block.pt")
