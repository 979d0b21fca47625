"""The timm and transformers models that `models.py --draw` picks from, built with random weights."""

from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from opsmith._ops.common.draws import log_uniform

_CONVOLUTIONAL = (
    *("resnet34", "resnext50_32x4d", "seresnet50", "regnetx_016", "regnety_032", "efficientnet_b0"),
    *("mobilenetv2_100", "mobilenetv3_large_100", "convnextv2_nano", "vgg16_bn", "repvgg_a2", "cspdarknet53"),
    "poolformer_s12",
)
#: These are built for one size of image.
_SIZED = ("vit_small_patch16_224", "deit3_base_patch16_224", "swin_tiny_patch4_window7_224", "mixer_b16_224")


def _sizes(width: int, inner: int, heads: int, **more: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, **more}


#: The longest input, and the sizes of a small released model where the config's defaults are a large one's.
_TEXT: dict[str, tuple[int, dict[str, int]]] = {
    "bert": (512, {}),
    "distilbert": (512, {}),
    "electra": (512, {}),
    "albert": (512, _sizes(768, 3072, 12)),
    "t5": (512, {}),
    "gpt2": (1024, {}),
    "opt": (2048, {}),
    "gpt_neox": (2048, _sizes(1024, 4096, 16)),
    "phi": (2048, {}),
    "llama": (2048, _sizes(2048, 5632, 32, num_key_value_heads=4)),
    "qwen2": (2048, _sizes(896, 4864, 14, num_key_value_heads=2)),
}
NAMES = (*_CONVOLUTIONAL, *_SIZED, *_TEXT)

#: A text model's layers are all alike, so more of them would only take longer to compile.
_LAYERS = 6
_VOCABULARY = 4096
_MOST_TOKENS = 16_384
_MOST_PIXELS = 128 * 224**2


@dataclass(frozen=True)
class Drawn:
    architecture: str
    batch: int
    size: int  #: an image's side, or a text's length

    def __str__(self) -> str:
        return f"{self.architecture}:{self.batch}x{self.size}"

    def build(self, small: bool) -> tuple[nn.Module, Tensor]:
        if self.architecture in _TEXT:
            shape = (2, 8) if small else (self.batch, self.size)
            return TextModel(self.architecture, 1 if small else _LAYERS), torch.randint(_VOCABULARY, shape)
        return _image_model(self.architecture, *((2, 64) if small else (self.batch, self.size)))


def draw(count: int, seed: int, names: list[str]) -> list[Drawn]:
    """No architecture repeats before all have been drawn, and the first ones don't depend on `count`."""
    chance, drawn = Random(seed), list[Drawn]()
    while len(drawn) < count:
        for name in chance.sample(names or NAMES, len(names or NAMES)):
            if name in _TEXT:
                size = log_uniform(chance, 32, _TEXT[name][0])
                most = _MOST_TOKENS // size
            else:
                size = chance.choice((160, 192, 224, 224, 256, 288, 384))
                most = _MOST_PIXELS // size**2
            drawn.append(Drawn(name, log_uniform(chance, 1, min(most, 128)), size))
    return drawn[:count]


class TextModel(nn.Module):
    """Gives the last hidden state, with no head and no cache."""

    def __init__(self, name: str, layers: int) -> None:
        super().__init__()
        import transformers

        transformers.logging.set_verbosity_error()  # The special tokens lie outside this vocabulary.
        sizes = {"num_hidden_layers": layers, "vocab_size": _VOCABULARY, **_TEXT[name][1]}
        config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes)
        kind = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
        self.model = kind.from_config(config)

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens).last_hidden_state


def _image_model(name: str, batch: int, size: int) -> tuple[nn.Module, Tensor]:
    import timm

    options: dict[str, Any] = {"img_size": size} if name in _SIZED else {}
    model = timm.create_model(name, pretrained=False, **options)
    with torch.no_grad():
        # Scales that start at zero would hide the errors of all that comes before them.
        for parameter_name, parameter in model.named_parameters():
            if not parameter_name.endswith("bias") and parameter.abs().max() < 1e-4:
                nn.init.normal_(parameter, std=0.1)
    images = torch.randn(batch, 3, size, size)
    # Without these images' own statistics, activations vanish or overflow on their way through a deep model.
    torch.optim.swa_utils.update_bn([images], model)
    layout = torch.channels_last
    return model.to(memory_format=layout), images.to(memory_format=layout)  # type: ignore[call-overload]
