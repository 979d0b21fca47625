"""The types in the families' public signatures."""

from typing import Literal, TypeVar

Array = TypeVar("Array")
Precision = Literal["highest", "tf32", "fp16"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
