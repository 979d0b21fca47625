"""What an operator gets from PyTorch by its declaration alone."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import opsmith as ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sparse CSR")

SPEC = """\
import torch
from opsmith.spec import Case, Spec, tensor

def reference(x, count=None, terms=False):
    return (x.exp().sum(1), x.argmax(1).to(x.dtype), x.exp())[: 2 + terms]

def backward(grad, terms%s):
    return {"x": (grad[:, None]%s) * terms}

put_rows = misnamed = count_calls = Spec(lambda **_: None, [])
sum_exp = Spec(reference, [Case(x=tensor(3, 4))], backward=backward)
"""


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    shutil.copy(Path(__file__).with_name("declared.cpp"), folder)
    return ops.load(folder)


@pytest.fixture
def mine(loaded):
    Path(loaded.__file__, "spec.py").write_text(SPEC % ("", ""))
    return loaded


def calls_made(mine, function):
    before = mine.count_calls(torch.ones(1))
    return function(), int(mine.count_calls(torch.ones(1)) - before)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_an_operator_with_no_output_mutates_its_input(mine, backend):
    def step(cache, rows, values):
        before = cache.sum()
        assert mine.put_rows(cache[1], rows, values * 2) is None
        return before, cache.sum()

    run = torch.compile(step, backend=backend, fullgraph=True) if backend else step
    for _ in range(2):
        cache, rows, values = torch.randn(2, 6, 3), torch.tensor([4, 1]), torch.randn(2, 3)
        expected, version = cache.clone(), cache._version
        expected[1, rows] = values * 2
        sums = cache.sum(), expected.sum()
        torch.testing.assert_close(run(cache, rows, values), sums)
        assert torch.equal(cache, expected)
        assert cache._version > version


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "view", [lambda cache: cache[1], lambda cache: cache.flatten(0, 1)[6:]], ids=["row", "slice"]
)
def test_compiled_code_writes_a_view_where_it_lies(mine, view, start):
    def step(cache, rows, values):
        mine.put_rows(view(cache), rows, values)
        mine.sum_exp(values, out=cache[0, :2, 0])

    torch._dynamo.reset()
    compiled, rows = torch.compile(step, fullgraph=True), torch.tensor([4, 1])
    for width, place in ((3, start), (3, 2), (5, start)):  # The last call has symbolic sizes.
        (expected, memory), values = torch.zeros(2, 4, 2, 6, width), torch.randn(2, width)
        step(expected[place], rows, values)
        compiled(memory[place], rows, values)
        assert torch.equal(memory, expected)


def test_a_mutated_input_may_not_overlap_another_or_lose_a_gradient(mine):
    memory, rows = torch.zeros(8, 3), torch.tensor([0, 1])
    mine.put_rows(memory[:4], rows, memory[4:6])
    with pytest.raises(ValueError, match="cache overlaps values"):
        mine.put_rows(memory[:4], rows, memory[3:5])
    with pytest.raises(ValueError, match=r"cache requires a gradient.*writes to it"):
        mine.put_rows(torch.zeros(4, 3, requires_grad=True), rows, memory[:2])
    with pytest.raises(ValueError, match=r"values requires a gradient.*only writes"):
        mine.put_rows(memory, rows, torch.ones(2, 3, requires_grad=True))


def test_a_mutating_operator_passes_pytorchs_checks(mine):
    torch.library.opcheck(
        torch.ops.opsmith.put_rows.default, (torch.zeros(4, 3), torch.tensor([2]), torch.ones(1, 3))
    )


def test_vmap_writes_each_members_own_tensor(mine):
    caches, rows, values = torch.zeros(2, 4, 3), torch.tensor([[0], [3]]), torch.ones(1, 3)
    torch.vmap(lambda cache, row: mine.put_rows(cache, row, values) or cache)(caches, rows)
    assert caches[..., 0].tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]
    with pytest.raises(ValueError, match="cache must be batched"):
        torch.vmap(lambda row: mine.put_rows(caches[0], row, values) or row)(rows)


def test_a_race_draws_indices_in_range_and_leaves_the_callers_tensor(mine):
    cache, values = torch.zeros(50, 3), torch.ones(40, 3)
    with ops.tuning():
        mine.put_rows(cache, torch.arange(40), values)
    assert cache.sum() == 120
    assert ops.explain(mine.put_rows, cache, torch.arange(40), values).plan.why == "the stored winner"


def test_a_saved_output_exists_only_if_it_is_wanted(mine):
    x = torch.randn(3, 4)
    assert len(mine.sum_exp(x)) == len(mine.sum_exp(x, terms=False)) == 2
    assert ops.explain(mine.sum_exp, x).plan.kernel == "inference"
    for terms in (True, True, torch.empty(3, 4)):
        torch.testing.assert_close(mine.sum_exp(x, terms=terms)[2], x.exp())
    with pytest.raises(ops.Unsupported, match="saved for backward"):
        mine.sum_exp(x, terms=True, kernel="inference")


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_backward_gets_the_saved_output(mine, backend):
    run = (
        torch.compile(lambda x: mine.sum_exp(x), backend=backend, fullgraph=True) if backend else mine.sum_exp
    )
    for rows in (3, 5):
        total, place = run(x := torch.randn(rows, 4, requires_grad=True))
        assert not place.requires_grad
        torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], x.exp())


def test_a_second_derivative_needs_the_saved_outputs_gradient(mine):
    def second(x):
        (first,) = torch.autograd.grad(mine.sum_exp(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="takes no grad_terms"):
        second(x)
    Path(mine.__file__, "spec.py").write_text(SPEC % (", grad_terms=0", " + grad_terms"))
    torch.testing.assert_close(second(x), x.exp())


def test_an_operator_may_mutate_and_have_a_gradient(mine):
    x, count = torch.randn(3, 4, requires_grad=True), torch.zeros(1)
    mine.sum_exp(x, count)[0].sum().backward()
    assert count > 0
    torch.testing.assert_close(x.grad, x.exp())


@pytest.mark.parametrize("size", [0, 5])
def test_vmap_makes_one_call_of_a_batched_operator(mine, size):
    x = torch.randn(3, size, 4)
    (total, _), calls = calls_made(mine, lambda: torch.vmap(mine.sum_exp, in_dims=1)(x))
    torch.testing.assert_close(total, x.exp().sum(2).T)
    assert calls == min(size, 1)
    each = torch.vmap(torch.func.grad(lambda x: mine.sum_exp(x)[0].sum()), in_dims=1, out_dims=1)(x)
    torch.testing.assert_close(each, x.exp())


def test_vmap_of_an_operator_itself_is_traced_whole(mine):
    x = torch.randn(5, 3, 4)
    compiled = torch.compile(lambda x: torch.vmap(mine.sum_exp)(x)[0], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), x.exp().sum(2))


def test_autocast_follows_the_policy_and_the_roles(mine):
    left, right, last = torch.randn(3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert mine.sum_exp(left.bfloat16())[0].dtype == torch.float32
        result = mine.misnamed(left, right, last, torch.tensor(2.0))
    torch.testing.assert_close(result, 2 * (left.bfloat16() @ right.bfloat16().T) + last)
    torch.testing.assert_close(mine.misnamed(left, right, last, torch.tensor(2.0)), 2 * left @ right.T + last)


def test_the_flop_counter_sees_every_operator(mine):
    A = ops.sparse.matrix(torch.eye(6).to_sparse_csr())
    x, weight = torch.randn(6, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    for call, flops in (
        (lambda: mine.sum_exp(x.detach()), 3 * 24),
        (lambda: mine.sum_exp(x.detach(), out=torch.empty(6)), 3 * 24),
        (lambda: ops.spmm(A, x).sum().backward(), 2 * 2 * 24),
        (lambda: ops.linear(x, weight, activation="gelu").sum().backward(), 3 * 2 * 6 * 4 * 5),
    ):
        with FlopCounterMode(display=False) as counter:
            call()
        assert counter.get_total_flops() == flops


BATCHED = {
    "vector": (ops.matmul, torch.matmul, [(5, 4), (2, 4, 3)], (0, None)),
    "ranks": (ops.matmul, torch.matmul, [(2, 3, 4), (5, 4, 3)], (None, 0)),
    "dots": (ops.matmul, torch.matmul, [(5, 4), (4, 5)], (0, 1)),
    "addmm": (ops.addmm, torch.addmm, [(5, 3), (5, 2, 4), (4, 3)], (0, 0, None)),
    "bias": (ops.linear, F.linear, [(5, 5, 4), (3, 4), (5, 3)], (0, None, 0)),
    "images": (ops.conv, F.conv2d, [(2, 5, 3, 6, 6), (4, 3, 3, 3)], (1, None)),
    "image": (ops.conv, F.conv2d, [(5, 3, 6, 6), (4, 3, 3, 3)], (0, None)),
}


@pytest.mark.parametrize(("ours", "theirs", "shapes", "dims"), BATCHED.values(), ids=BATCHED)
def test_vmap_makes_one_call_of_a_built_in_operator(device, ours, theirs, shapes, dims):
    inputs = [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]
    with ops.use() as usage:
        result = torch.vmap(ours, dims)(*inputs)
    assert usage.taken.total() == 1
    torch.testing.assert_close(result, torch.vmap(theirs, dims)(*inputs))
    member = [x if dim is None else x.select(dim, 0) for x, dim in zip(inputs, dims, strict=True)]
    every = tuple(range(len(member)))
    torch.testing.assert_close(*(torch.func.jacrev(f, every)(*member) for f in (ours, theirs)))


def test_vmap_refuses_what_one_member_would():
    weight, bias = torch.ones(3, 4), torch.ones(5, 3)
    with pytest.raises(ValueError, match="bias has shape"):
        torch.vmap(lambda x: ops.linear(x, weight, bias))(torch.ones(5, 4))
