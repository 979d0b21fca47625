"""A winner serves nearby sizes, and sparse matrices of like statistics."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import opsmith
from opsmith._runtime.native import core

NEARBY, STORED = "a nearby problem's winner", "the stored winner"


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def why(operator, *args, **kwargs):
    core.forget_plans()
    return opsmith.explain(operator, *args, **kwargs).plan.why


def entries(store):
    return list(store.rglob("*.json"))


@pytest.fixture
def tuned():
    with opsmith.tuning():
        opsmith.matmul(ones(100, 32), ones(32, 16))


def test_a_changing_batch_races_once(tuned, store):
    with opsmith.tuning():
        for rows in (67, 99, 101, 128, 150):
            assert (opsmith.matmul(ones(rows, 32), ones(32, 16)) == 32).all()
            assert why("matmul", ones(rows, 32), ones(32, 16)) == NEARBY
    assert len(entries(store)) == 1
    assert why("matmul", ones(100, 32), ones(32, 16)) == STORED


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (ones(170, 32), ones(32, 16)),
        (ones(140, 44), ones(44, 20)),  # Each size is near, but the work isn't.
        (ones(100, 33), ones(33, 16)),
        (ones(32, 104).T, ones(32, 16)),
        (ones(104, 32, dtype=np.float64), ones(32, 16, dtype=np.float64)),
    ],
    ids=["rows", "work", "alignment", "order", "dtype"],
)
def test_another_kind_of_problem_is_not_served(tuned, a, b):
    assert why("matmul", a, b) not in (NEARBY, STORED)


def test_options_must_be_equal_but_a_shape_given_as_numbers_may_differ():
    def gradient(batch):
        return "conv_grad_input", (batch, 4, 8, 8), ones(4, 4, 1, 1), ones(batch, 4, 8, 8)

    with opsmith.tuning():
        opsmith.conv_grad_input(*gradient(8)[1:])
    assert why(*gradient(9)) == NEARBY
    assert why(*gradient(9), dilation=2) != NEARBY


def test_the_configuration_carries_over(contest):
    with opsmith.tuning():
        contest.contest(ones(8), ones(8, 8))
    plans = [opsmith.explain("contest", ones(rows), ones(rows, 8)).plan for rows in (8, 9)]
    assert [plan.why for plan in plans] == [STORED, NEARBY]
    assert (plans[0].kernel, plans[0].config) == (plans[1].kernel, plans[1].config)


def test_a_kernel_that_is_added_to_an_operator_runs_only_where_it_was_checked(run_python):
    program = """
        contest, _ = map(opsmith.load, sys.argv[1:])
        with opsmith.tuning():
            contest.contest(square(40)[0], square(40), kernel="newcomer")
        for size in (40, 44):
            print(opsmith.explain("contest", square(size)[0], square(size), kernel="newcomer").plan.why)
    """
    output, _ = run_python(program, *map(Path(__file__).with_name, ("contest.cu", "newcomer.cpp")))
    assert output.splitlines() == [STORED, "forced"]


def test_a_merged_store_carries_over_too(tuned, store):
    lines = core.export_store()
    shutil.rmtree(store)
    assert why("matmul", ones(104, 32), ones(32, 16)) != NEARBY
    core.merge_into_store(lines, b"an export")
    assert why("matmul", ones(104, 32), ones(32, 16)) == NEARBY


def test_bench_races_the_problem_itself(tuned, store):
    opsmith.bench("matmul", shapes="104x32x16", dtypes=["float32"], device="cpu", compile=False, rounds=3)
    assert why("matmul", ones(104, 32), ones(32, 16)) == STORED


def graph(seed, nodes=2000, skew=0.0):
    chance = np.random.default_rng(seed)
    weights = np.arange(1, nodes + 1) ** -skew
    rows = chance.choice(nodes, 10 * nodes, p=weights / weights.sum())
    edges = ones(len(rows)), (rows, chance.integers(nodes, size=len(rows)))
    return opsmith.sparse.matrix(scipy.sparse.csr_array(edges, shape=(nodes, nodes))), ones(nodes, 8)


@pytest.mark.parametrize("skew", [0.0, 0.8])
def test_a_sampled_graph_races_once(store, skew):
    with opsmith.tuning():
        for seed in range(6):
            opsmith.spmm(*graph(seed, 2000 + 50 * seed, skew))
    assert len(entries(store)) == 1
    assert why(opsmith.spmm, *graph(9, skew=skew)) == NEARBY
    assert why(opsmith.spmm, *graph(9, skew=0.8 - skew)) != NEARBY


def test_masks_of_equal_density_are_told_apart_by_their_structure(store):
    chance = np.random.default_rng(0)
    masks = [
        chance.random((128, 128)) < 0.5,
        (chance.random((128, 32, 4)).argsort(-1) < 2).reshape(128, 128),
        np.kron(chance.random((8, 8)) < 0.5, np.ones((16, 16), bool)),
    ]
    with opsmith.tuning():
        for mask in masks:
            opsmith.spmm(opsmith.sparse.matrix(scipy.sparse.csr_array(mask * ones(1))), ones(128, 8))
    assert len(entries(store)) == 3
