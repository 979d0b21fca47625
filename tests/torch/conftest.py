from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opsmith

# A user's operator, with two outputs.
SOURCE = """\
#include <opsmith/kernel.h>
using namespace opsmith;
namespace {
const Operator op("powers", {input("x"), real("scale").defaults_to(1.0), output("square"), output("cube")},
                  [](const Problem& p) {
  expect<WrongType>(p["x"].dtype == DType::float32, "x has dtype ", p["x"].dtype, ", but must be float32");
  const Layout out(DType::float32, p.device(), p["x"].shape);
  return Result{{out, out}};
});
struct Powers : Plan {
  static void offer(const Problem& p, Offers& offers) {
    require(p["x"].contiguous(), "x isn't contiguous");
    offers.add();
  }
  void run(const Context&, const Call& call) const override {
    for (int64_t i = 0; i < call["x"].numel(); ++i) {
      const float x = call["x"].as<float>()[i] * call.real("scale");
      call["square"].as<float>()[i] = x * x;
      call["cube"].as<float>()[i] = x * x * x;
    }
  }
};
const KernelOf<Powers> powers_kernel({.name = "cpu", .operators = "powers", .device = DeviceKind::cpu});
}
"""
SPEC = """\
from opsmith.spec import Case, Spec, tensor

def backward(grads, x, scale=1.0):
    return {"x": grads[0] * 2 * scale**2 * x + grads[1] * 3 * scale**3 * x * x}

spec = Spec(
    lambda x, scale=1.0: ((x * scale) ** 2, (x * scale) ** 3),
    [Case(x=tensor(5, 7)), Case(x=tensor(300), scale=0.5)],
    backward=backward,
)
"""


@pytest.fixture(scope="session")
def powers_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("powers")
    (folder / "powers.cpp").write_text(SOURCE)
    return folder


@pytest.fixture(scope="session")
def _powers(powers_folder):
    return opsmith.load(powers_folder).powers


@pytest.fixture
def powers(_powers, powers_folder):
    """Its spec is `spec.py` in `powers_folder`, which a test may rewrite."""
    (powers_folder / "spec.py").write_text(SPEC)
    return _powers


@pytest.fixture(autouse=True)
def exact_float32():
    torch.manual_seed(0)
    before, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func.overloadpacket)] += 1
        return func(*args, **kwargs or {})


@pytest.fixture
def counting():
    """Makes a mode that counts the calls of each operator, by compiled code too."""
    return Counting
