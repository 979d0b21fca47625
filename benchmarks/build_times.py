"""Seconds from an edit to a callable operator, for each template and for PyTorch's `load_inline`.

Usage: python benchmarks/build_times.py [TEMPLATE...]. On a GPU, each time includes the first call.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils import cpp_extension

import opsmith
from opsmith._harness.bench.timers import wall_seconds
from opsmith._jit import toolchain
from opsmith._runtime.native import PACKAGE_FOLDER
from opsmith._spec.discovery import spec_of

INLINE_DECLARATION = "torch::Tensor add_relu(torch::Tensor x, torch::Tensor y);"
INLINE_SOURCE = """
__global__ void kernel(const float* x, const float* y, float* out, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = fmaxf(x[i] + y[i], 0);
}
torch::Tensor add_relu(torch::Tensor x, torch::Tensor y) {
  auto out = torch::empty_like(x);
  kernel<<<(x.numel() + 255) / 256, 256>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
"""
HAS_GPU = torch.cuda.is_available()


def seconds(work: Callable[[], object]) -> float:
    return wall_seconds([work], 1, "cuda" if HAS_GPU else "cpu")[0][0]


def time_template(template: str, scratch: Path) -> float:
    name = f"timed_{template.replace('-', '_')}"
    folder = scratch / name
    subprocess.check_output([sys.executable, "-m", "opsmith", "new", folder, "--template", template])
    build = seconds(lambda: opsmith.load(folder))
    function = getattr(opsmith.load(folder), name)
    call = 0.0
    if HAS_GPU or template == "cpu":
        spec = spec_of(function)
        arguments = spec.cases[1].arguments(spec.dtypes[0], "cpu" if template == "cpu" else "cuda")
        call = seconds(lambda: function(**arguments))
    cached = f"cached load {load_in_new_process(folder) * 1e3:.0f} ms"
    print(f"{template}: {build + call:.2f} s, of which the first call is {call:.2f} s; {cached}", flush=True)
    return build + call


def load_in_new_process(folder: Path) -> float:
    """Starting the CUDA driver is left out, since a program that has GPU tensors has already paid for it."""
    script = (
        "import sys, time, opsmith; opsmith._core.gpus(); start = time.perf_counter(); "
        "opsmith.load(sys.argv[1]); print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", script, folder]))


def time_load_inline(scratch: Path) -> float:
    x = torch.ones(1024, device="cuda")
    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    return seconds(
        lambda: cpp_extension.load_inline(
            "add_relu",
            INLINE_DECLARATION,
            INLINE_SOURCE,
            functions=["add_relu"],
            build_directory=str(scratch),
        ).add_relu(x, x)
    )


def time_nvcc(preamble: str, scratch: Path) -> float:
    file = scratch / "bare.cu"
    file.write_text(f"{preamble}\n__global__ void kernel(float* x) {{ *x = 1; }}\n")
    command = [toolchain.nvcc(), "-std=c++20", toolchain.HOPPER, f"-I{PACKAGE_FOLDER}/include", "-c", file]
    return min(seconds(lambda: subprocess.run(command, check=True, cwd=scratch)) for _ in range(2))


def main() -> None:
    if HAS_GPU:
        torch.zeros(1, device="cuda")
    print(torch.cuda.get_device_name() if HAS_GPU else "no GPU", f"with {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["OPSMITH_CACHE"] = str(scratch / "cache")
        bare, with_header = time_nvcc("", scratch), time_nvcc("#include <opsmith/kernel.h>", scratch)
        print(f"bare nvcc: {bare:.2f} s; opsmith/kernel.h adds {with_header - bare:.2f} s", flush=True)
        templates = sys.argv[1:] or ("cpu", "cuda", "cudnn", "cute")
        times = {name: time_template(name, scratch) for name in templates}
        if HAS_GPU and "cuda" in times:
            inline = time_load_inline(scratch)
            print(f"load_inline: {inline:.2f} s, or {inline / times['cuda']:.1f} times the cuda template")


if __name__ == "__main__":
    main()
