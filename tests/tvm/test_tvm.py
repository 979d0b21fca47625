"""The offloaded module, against TVM's own build of the same one."""

import numpy as np
import pytest

import opsmith

tvm = pytest.importorskip("tvm")
relax = tvm.relax
R = relax.op


def module_of(function, *types):
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"x{i}", relax.TensorType(*each)) for i, each in enumerate(types)]
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(function(*inputs))
        builder.emit_func_output(result)
    return builder.get()


def run(module, arrays):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


def floats(*shapes, dtype="float32"):
    return [(shape, dtype) for shape in shapes]


def shared(x, w):
    product = R.matmul(x, w)
    return R.nn.relu(product) + product * product


def nhwc(x, w, b):
    y = R.nn.conv2d(x, w, strides=2, padding=(1, 2), data_layout="NHWC", kernel_layout="HWIO")
    return R.nn.silu(y + b)


# The function, its inputs' types, how many partitions it has, and the operators that stay with TVM.
CASES = {
    "dense": (
        lambda x, w, b: R.nn.gelu(R.linear(R.nn.gelu_tanh(R.linear(x, w, b)), R.permute_dims(w))),
        floats((3, 5, 8), (6, 8), (6,)),
        2,
        ["permute_dims"],
    ),
    "half to float": (
        lambda x, w, b: R.nn.relu(R.linear(x, w, b, out_dtype="float32")),
        [*floats((4, 64), (6, 64), dtype="float16"), ((6,), "float32")],
        1,
        [],
    ),
    "int8": (lambda a, b: R.matmul(a, b, out_dtype="int32"), floats((4, 9), (9, 3), dtype="int8"), 1, []),
    "batched": (
        lambda a, b, c: R.sigmoid(c + R.matmul(a, R.permute_dims(b, [0, 2, 1]))),
        floats((2, 3, 4), (2, 5, 4), (3, 5)),
        1,
        ["sigmoid"],
    ),
    "two products": (lambda x, w: R.matmul(x, w) + R.matmul(w, x), floats((4, 4), (4, 4)), 2, []),
    "shared": (shared, floats((3, 4), (4, 5)), 1, ["add", "multiply", "relu"]),
    "growing bias": (lambda x, w, b: R.matmul(x, w) + b, floats((1, 4), (4, 5), (3, 5)), 1, ["add"]),
    "nchw": (
        lambda x, w, b: R.nn.relu(R.nn.conv2d(x, w, padding=1, dilation=(1, 2), groups=2) + b),
        floats((2, 4, 6, 7), (6, 2, 3, 3), (1, 6, 1, 1)),
        1,
        ["reshape"],
    ),
    "nhwc": (nhwc, floats((2, 6, 7, 3), (3, 2, 3, 4), (4,)), 1, ["reshape"]),
    "bias by column": (
        lambda x, w, b: R.nn.conv2d(x, w) + b,
        floats((1, 2, 4, 4), (4, 2, 1, 1), (4,)),
        1,
        ["add"],
    ),
    "uneven padding": (
        lambda x, w: R.nn.conv2d(x, w, padding=(0, 0, 1, 1)),
        floats((1, 2, 4, 4), (3, 2, 2, 2)),
        0,
        ["conv2d"],
    ),
}


def operators_in(module):
    calls = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    names = (call.op.name.rpartition(".")[2] for call in calls if isinstance(call, relax.Call))
    return sorted(name for name in names if name != "call_dps_packed")


@pytest.mark.parametrize(("function", "types", "partitions", "left"), CASES.values(), ids=CASES)
def test_results_are_tvms(function, types, partitions, left):
    module = module_of(function, *types)
    text = module.script()
    offloaded, count = opsmith.tvm.offload(module)
    assert (count, operators_in(offloaded), module.script()) == (partitions, left, text)
    chance = np.random.default_rng(0)
    arrays = [chance.normal(0, 30 if dtype == "int8" else 1, shape).astype(dtype) for shape, dtype in types]
    ours, theirs = run(offloaded, arrays), run(module, arrays)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_a_dynamic_batch_and_constant_weights():
    weight = np.arange(12, dtype="float32").reshape(4, 3)
    rows = tvm.tirx.Var("rows", "int64")
    module = module_of(lambda x: R.nn.relu(R.matmul(x, relax.const(weight))), ((rows, 4), "float32"))
    offloaded, count = opsmith.tvm.offload(module)
    assert count == 1
    for size in (1, 5):
        x = np.arange(size * 4, dtype="float32").reshape(size, 4) - 3
        np.testing.assert_array_equal(run(offloaded, [x]), np.maximum(x @ weight, 0))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="mod has type str"):
        opsmith.tvm.offload("model.onnx")
