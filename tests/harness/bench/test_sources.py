import pytest

import opsmith

ADDED_KERNEL = """
#include <opsmith/kernel.h>
using namespace opsmith;
struct Zeros : Plan {
  static void offer(const Problem&, Offers& offers) { offers.add(); }
  void run(const Context&, const Call& call) const override {
    for (int64_t i = 0; i < call["out"].numel(); ++i) static_cast<float*>(call["out"].data)[i] = 0;
  }
};
const KernelOf<Zeros> kernel({.name = "zeros", .operators = "bench_negate", .device = DeviceKind::cpu});
"""


def test_two_versions_of_a_source_race_in_one_run(negate):
    slow = negate("slow", "Nanoseconds = 0", "Nanoseconds = 30'000'000")
    record = opsmith.bench(negate("current"), against=slow, device="cpu", rounds=3)
    (race,) = record.races
    assert record.ok and [timing.name for timing in race.timings] == ["old", "new", "new again"]
    assert race["new"].seconds < 0.03 <= race["old"].seconds
    (afterwards,) = opsmith.bench("bench_negate", device="cpu", rounds=3).races
    assert afterwards["tuned"].seconds < 0.03


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_added_kernel_enters_alone_and_is_checked(negate, tmp_path):
    opsmith.load(negate("current"))
    (tmp_path / "zeros.cpp").write_text(ADDED_KERNEL)
    record = opsmith.bench(tmp_path / "zeros.cpp", device="cpu", rounds=3, tune=False)
    (refusal,) = record.refusals
    assert "zeros: its result is wrong" in refusal
    assert record.races[0]["untuned"].plan == "cpu"
