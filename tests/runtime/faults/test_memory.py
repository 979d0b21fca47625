import json
import math

import pytest
import torch

import opsmith

# In a process of its own, where nothing else has left free memory behind.
MANY_SHAPES = """
    import itertools, json, os, random, resource

    def used():
        host = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        return host, -torch.cuda.mem_get_info()[0] if os.environ["DEVICE"] == "cuda" else 0

    if os.environ["DEVICE"] == "cuda":
        import torch
        a = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
    else:
        a = np.ones((64, 64), "f")
    shapes = list(itertools.product(range(1, 26), range(1, 21), range(1, 46)))
    random.Random(0).shuffle(shapes)
    for m, k, n in shapes[10_000:]:  # these fill our caches and the vendors'
        opsmith.matmul(a[:m, :k], a[:k, :n])
    before = used()
    for m, k, n in shapes[:10_000]:
        left, right = a[:m, :k], a[:k, :n]
        for _ in range(10):
            opsmith.matmul(left, right)
    print(json.dumps([now - then for now, then in zip(used(), before)]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timing])])
def test_100_000_calls_over_10_000_shapes_leave_memory_flat(run_python, device):
    host, gpu = json.loads(run_python(MANY_SHAPES, DEVICE=device))
    assert host < 1 << 20 and gpu <= 2 << 20


@pytest.mark.gpu
@pytest.mark.timing  # other programs would meanwhile find no memory
@pytest.mark.parametrize("times_too_large", [1.1, 50])
@pytest.mark.parametrize(
    ("convert", "error"), [(torch.from_dlpack, torch.OutOfMemoryError), (None, MemoryError)]
)
def test_the_call_after_running_out_of_gpu_memory_works(convert, error, times_too_large):
    def ones(*shape):
        tensor = opsmith.generate(shape, "float32", "constant", value=1, device="cuda")
        return convert(tensor) if convert else tensor

    free, total = torch.cuda.mem_get_info()
    side = math.isqrt(int(total * times_too_large / 4))
    with pytest.raises(error, match=r"out of memory|has no room"):
        opsmith.matmul(ones(side, 1), ones(1, side))
    assert torch.cuda.mem_get_info()[0] > free - (1 << 30)
    assert torch.from_dlpack(opsmith.matmul(ones(8, 16), ones(16, 8))).eq(16).all()
