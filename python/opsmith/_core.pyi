import enum
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

class Unsupported(RuntimeError): ...
class Prepared: ...

class Tensor:
    @staticmethod
    def empty(shape: Sequence[int], dtype: object = "float32", device: object = "cpu") -> Tensor: ...
    @staticmethod
    def from_dlpack(array: object) -> Tensor: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def to(self, device: object) -> Tensor: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def fill(array: object, kind: int, first: float, second: float, seed: int, /) -> None: ...

class Kernel:
    name: str
    device: str
    baseline: bool
    file: str
    source: str  # what it was loaded from; empty if it is built in
    binary: str

class _Parameter(TypedDict):
    name: str
    kind: str
    required: bool
    in_place: bool
    words: list[str]

class _Survey(TypedDict):
    problem: str
    outputs: list[tuple[str, tuple[int, ...], tuple[int, ...], str]]  # name, shape, strides, dtype
    flops: float
    bytes: float
    candidates: list[tuple[str, float | None]]  # a value for `kernel=`, and its estimate in seconds
    declines: dict[str, str]

class Operator:
    name: str
    parameters: list[_Parameter]
    source: str
    binary: str
    def kernels(self) -> list[Kernel]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def call_in_order(self, *args: Any) -> Any: ...
    def call_with_allocator(
        self,
        empty: Callable[[tuple[int, ...], tuple[int, ...], str, bool], Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any: ...
    def decide(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...
    def survey(self, *args: Any, **kwargs: Any) -> _Survey: ...

def operators() -> list[Operator]: ...
def find_operator(name: str) -> Operator: ...
def cached_plans() -> int: ...

class Vendor(enum.Enum):
    cublas = 0
    cublaslt = 1
    cudnn = 2
    cusparse = 3

class _Gpu(TypedDict):
    name: str
    capability: int
    multiprocessors: int
    l2_bytes: int
    memory_bytes: int
    hopper: bool

def vendor_version(library: Vendor, /) -> str: ...
def vendor_path(library: Vendor, /) -> str: ...
def add_library_directory(directory: bytes, /) -> None: ...
def gpus() -> list[_Gpu]: ...
def why_no_gpu() -> str: ...
def cuda_versions() -> tuple[int, int]: ...
