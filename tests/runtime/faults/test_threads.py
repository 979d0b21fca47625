import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opsmith

pytestmark = pytest.mark.gpu


def test_eight_threads_on_eight_streams_while_one_tunes():
    start, tuned = threading.Barrier(8, timeout=120), threading.Event()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()), opsmith.tuning(index == 0):
            a = torch.full((40, 1032), index + 1, dtype=torch.float16, device="cuda")
            x = torch.full((2, 16, 9, 9), index + 1, dtype=torch.float16, device="cuda")
            b, weight = a.new_ones(1032, 72), x.new_ones(24, 16, 3, 3)
            start.wait()
            while True:
                last = tuned.is_set()
                try:
                    assert opsmith.matmul(a, b).eq(1032 * (index + 1)).all()
                    assert opsmith.conv(x, weight).eq(144 * (index + 1)).all()
                finally:
                    if index == 0:
                        tuned.set()
                if last:
                    return opsmith.explain(opsmith.matmul, a, b).plan.why

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(8))) == {"the stored winner"}
