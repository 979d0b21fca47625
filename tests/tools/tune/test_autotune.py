import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opsmith
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of

STORED = "the stored winner"


def operands(device, rows=8, columns=16, dtype=torch.float32):
    return torch.ones(rows, dtype=dtype, device=device), torch.ones(rows, columns, dtype=dtype, device=device)


def chosen(function, *args, **kwargs):
    plan = opsmith.explain(function, *args, **kwargs).plan
    return plan.kernel.partition(".")[0], plan.config, plan.why


def outcomes(function, *args, **kwargs):
    return {trial["candidate"]: trial for trial in core.autotune(operator_of(function), *args, **kwargs)}


@pytest.mark.timing
def test_a_kernel_that_is_slow_to_set_up_enters_only_its_best_estimates(contest, device):
    trials = outcomes(contest.contest, *operands(device, 77))
    reasons = [trials[f"ponderous.{device}:delay={200 + i}"]["reason"] for i in range(5)]
    assert reasons == [""] * 3 + ["its kernel is slow to set up"] * 2


@pytest.mark.timing
def test_the_fastest_wins_and_replaces_the_cached_plan(contest, device):
    c, x = operands(device)
    assert chosen(contest.contest, c, x) == ("steady", "delay=900", "the best estimate")
    with opsmith.tuning():
        assert contest.contest(c, x).tolist() == [17] * 8
    assert chosen(contest.contest, c, x) == ("loose", "delay=120,atomics=1", STORED)


@pytest.mark.timing
def test_one_race_stores_the_best_of_each_close_family(contest, device, store):
    c, x = operands(device)
    with opsmith.tuning():
        contest.contest(c, x)
        assert chosen(contest.contest, c, x, kernel="quick") == ("quick", "delay=300", STORED)
    assert len(list(store.rglob("*.json"))) == 1


@pytest.mark.timing
def test_a_familys_winner_is_not_the_overall_winner(contest, device):
    c, x = operands(device)
    with opsmith.tuning():
        contest.contest(c, x, kernel="quick")
    assert chosen(contest.contest, c, x, kernel="quick") == ("quick", "delay=300", STORED)
    assert chosen(contest.contest, c, x)[2] == "the best estimate"
    assert chosen(contest.contest, c, x, kernel="quick:delay=600")[:2] == ("quick", "delay=600")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_wrong_kernels_lose_however_fast(contest, device, dtype):
    c, x = operands(device, 13, 512, dtype)
    with pytest.warns(RuntimeWarning, match="left out of the race"):
        trials = outcomes(contest.contest, c, x)
    reasons = {int(name[-1]): trial["reason"] for name, trial in trials.items() if "faulty" in name}
    assert "differs from the baseline's" in reasons[1]
    assert "in 1 of 13 values" in reasons[2]
    assert "in 13 of 13 values" in reasons[3]
    assert reasons[4] == "it changed its input x"
    assert ("differs" in reasons[5]) == (dtype == torch.float32)
    assert reasons[6] == "it gave up"
    assert not any(trial["outcome"] == "failed" for name, trial in trials.items() if "faulty" not in name)
    assert contest.contest(c, x).tolist() == pytest.approx([513] * 13, rel=torch.finfo(dtype).eps)
    assert x.eq(1).all()


def test_a_lower_precision_admits_a_kernel_that_rounds(contest, device):
    with pytest.warns(RuntimeWarning):
        trials = outcomes(contest.contest, *operands(device, 13, 512), precision="tf32")
    assert trials[f"faulty.{device}:fault=5"]["outcome"] == "finalist"
    assert trials[f"faulty.{device}:fault=1"]["outcome"] == "failed"


def test_nothing_is_stored_if_every_candidate_is_wrong(contest, device, store):
    with pytest.warns(RuntimeWarning, match="fault=1: out differs"), opsmith.tuning():
        contest.contest(*operands(device, 13, 7), kernel="faulty:fault=1")
    assert not store.exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_the_first_call_with_out_being_c_accumulates_once(device, dtype, store):
    c, a, b = (torch.ones(64, 64, dtype=dtype, device=device) for _ in range(3))
    with opsmith.tuning():
        opsmith.addmm(c, a, b, out=c)
    assert c.eq(65).all() and a.eq(1).all() and b.eq(1).all()
    assert opsmith.explain(opsmith.addmm, c, a, b, out=c).plan.why == STORED


def test_a_winner_for_aligned_operands_is_not_used_one_element_off(device):
    storage = torch.ones(64 * 64 + 1, dtype=torch.float16, device=device)
    aligned, shifted = storage[:-1].view(64, 64), storage[1:].view(64, 64)
    with opsmith.tuning():
        opsmith.matmul(aligned, aligned)
    assert opsmith.explain(opsmith.matmul, shifted, aligned).plan.why != STORED
    assert opsmith.matmul(shifted, aligned).eq(64).all()
    with opsmith.tuning():
        assert opsmith.matmul(shifted, aligned).eq(64).all()


@pytest.mark.timing
def test_scratch_tensors_have_the_callers_alignment(contest, device):
    x = torch.ones(8 * 16 + 1, device=device)[1:].view(8, 16)
    trials = outcomes(contest.contest, operands(device)[0], x, kernel="quick")
    assert [trial["outcome"] for trial in trials.values()] == ["finalist", "declined"]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.complex64]
)
@pytest.mark.filterwarnings("error")
def test_honest_kernels_pass_on_awkward_layouts(device, dtype):
    a = torch.ones(1, 48, 1, dtype=dtype, device=device).expand(3, 48, 80)
    b = torch.ones(72, 160, dtype=dtype, device=device)[:, ::2].T
    out = torch.zeros(3, 48, 100, dtype=torch.int32 if dtype == torch.int8 else dtype, device=device)
    with opsmith.tuning():
        opsmith.matmul(a, b, out=out[..., 1:73])
    assert opsmith.explain(opsmith.matmul, a, b, out=out[..., 1:73]).plan.why == STORED
    assert out[..., 1:73].eq(80).all() and out.count_nonzero() == 3 * 48 * 72


@pytest.mark.parametrize("activation", ["gelu", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("error")
def test_honest_fused_kernels_pass(device, dtype, activation):
    x, weight, bias, residual = (
        torch.ones(shape, dtype=dtype, device=device) for shape in ((64, 1024), (128, 1024), 128, (64, 128))
    )
    trials = outcomes("linear", x, weight, bias, activation, residual, out=residual)
    assert next(iter(trials.values()))["outcome"] == "finalist"
    assert residual.eq(1).all()


def test_indices_are_the_callers_own(contest, device):
    rows = torch.arange(8, dtype=torch.int32, device=device)
    with (
        pytest.warns(RuntimeWarning, match="fault=7: out differs from the baseline's in 1 of 8"),
        opsmith.tuning(),
    ):
        assert contest.contest(*operands(device), rows).tolist() == [17] * 8


def test_an_empty_output_is_not_raced(store):
    with opsmith.tuning():
        opsmith.matmul(torch.ones(0, 4), torch.ones(4, 4))
    assert not store.exists()


@pytest.mark.timing
def test_child_plans_are_tuned(contest, device):
    c, x = operands(device)
    with opsmith.tuning():
        assert contest.contest_twice(c, x).tolist() == [33] * 8
    (child,) = opsmith.explain(contest.contest_twice, c, x).plan.children
    assert (child.kernel, child.why) == (f"loose.{device}", STORED)


@pytest.mark.timing
def test_deterministic_modes_have_their_own_winner(contest, device):
    c, x = operands(device)
    with opsmith.tuning():
        contest.contest(c, x)
        with opsmith.deterministic():
            contest.contest(c, x)
    with opsmith.deterministic():
        assert chosen(contest.contest, c, x) == ("quick", "delay=300", STORED)
        with pytest.raises(opsmith.Unsupported, match="isn't deterministic"):
            contest.contest(c, x, kernel="loose")
    torch.use_deterministic_algorithms(True)
    try:
        assert chosen(contest.contest, c, x) == ("quick", "delay=300", STORED)
    finally:
        torch.use_deterministic_algorithms(False)
    assert chosen(contest.contest, c, x)[0] == "loose"


def test_modes_nest_end_on_errors_and_stay_on_their_thread(store):
    a = torch.ones(4, 4)
    with pytest.raises(KeyError), opsmith.tuning():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(opsmith.matmul, a, a).result()
        with opsmith.tuning(False):
            opsmith.matmul(a, a)
        raise KeyError
    opsmith.matmul(a, a)
    assert not store.exists()
    with pytest.raises(TypeError, match="enabled is 'yes'"), opsmith.tuning("yes"):
        pass


def test_threads_share_one_race_while_others_keep_running(contest, device):
    c, x = operands(device)
    done = threading.Event()

    def tune():
        with opsmith.tuning():
            return chosen(contest.contest, c, x)[2]

    def work():
        while not done.is_set():
            assert opsmith.matmul(x, x.T).eq(16).all()

    with ThreadPoolExecutor(4) as pool:
        worker = pool.submit(work)
        try:
            reasons = list(pool.map(lambda _: tune(), range(3)))
        finally:
            done.set()
        worker.result()
    assert set(reasons) <= {"the winner of a race", STORED}
    assert chosen(contest.contest, c, x)[2] == STORED


@pytest.mark.timing
def test_ctrl_c_interrupts_a_race_and_keeps_earlier_results(contest, device, store):
    with opsmith.tuning():
        contest.contest(*operands(device))
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        start = time.perf_counter()
        with pytest.raises(KeyboardInterrupt):
            contest.contest(*operands(device, 99), kernel="steady")
        assert time.perf_counter() - start < 1.5
        assert contest.contest(*operands(device, 3)).tolist() == [17] * 3
    assert len(list(store.rglob("*.json"))) == 2


@pytest.mark.gpu
def test_nothing_is_raced_under_capture(contest, store):
    c, x = operands("cuda")
    graph = torch.cuda.CUDAGraph()
    with opsmith.tuning(), torch.cuda.graph(graph):
        out = contest.contest(c, x)
    graph.replay()
    assert out.tolist() == [17] * 8
    assert not store.exists()


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.filterwarnings("error")
def test_a_typical_matmul_tunes_in_two_seconds():
    warm_up, a = (torch.ones(n, n, dtype=torch.bfloat16, device="cuda") for n in (1024, 4096))
    with opsmith.tuning():
        opsmith.matmul(warm_up, warm_up.T)
        start = time.perf_counter()
        opsmith.matmul(a, a.T)
    assert time.perf_counter() - start < 2
