// Deliberately wrong kernels. Those of the `fatal` family end or stall their process.
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "twice.h"

namespace {

using namespace opsmith;

void right(const Arrays& a) {
  for (int64_t i = 0; i < a.count; ++i) a.out[i] = 2 * a.x[i];
}

void skips_the_tail(const Arrays& a) {
  for (int64_t i = 0; i < a.count / 8 * 8; ++i) a.out[i] = 2 * a.x[i];
}

void adds_to_output(const Arrays& a) {
  for (int64_t i = 0; i < a.count; ++i) a.out[i] += 2 * a.x[i];
}

void trusts_workspace(const Arrays& a) {
  for (int64_t i = 0; i < a.count; ++i) a.out[i] = a.workspace[i] += 2 * a.x[i];
}

void writes_past_the_end(const Arrays& a) {
  for (int64_t i = 0; i < round_up(a.count, 8); ++i) a.out[i] = 2 * a.x[i];
}

void writes_before_the_start(const Arrays& a) {
  right(a);
  a.out[-1] = 0;
}

void overruns_workspace(const Arrays& a) {
  right(a);
  a.workspace[round_up(a.count, 64)] = 1;
}

void masks_by_multiplying(const Arrays& a) {
  right(a);
  a.out[a.count - 1] += 0 * a.x[a.count];
}

void works_in_its_input(const Arrays& a) {
  for (int64_t i = 0; i < a.count; ++i) a.out[i] = a.x[i] *= 2;
}

void varies_in_the_last_bit(const Arrays& a) {
  static int runs = 0;
  right(a);
  if (++runs % 2 == 0 && a.out[0] != std::round(a.out[0])) a.out[0] = std::nextafter(a.out[0], 0.0F);
}

void throws(const Arrays& a) {
  expect<Error>(a.count < 100, "too many elements");
  right(a);
}

void crashes(const Arrays& a) {
  if (a.count > 100) std::raise(SIGSEGV);
  right(a);
}

void hangs(const Arrays& a) {
  if (a.count > 100) std::this_thread::sleep_for(std::chrono::hours(1));
  right(a);
}

void prints(const Arrays& a) {
  std::puts("debugging");
  std::fflush(stdout);
  right(a);
}

/// Only the last of its configurations is wrong.
class Configured : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["x"].contiguous(), "x is strided");
    for (int unroll = 1; unroll <= 12; ++unroll) offers.add({{"unroll", unroll}});
  }
  Configured(const Problem& /*problem*/, Planner& planner)
      : factor_(planner.config()["unroll"] == 12 ? 3 : 2) {}

  void run(const Context& /*context*/, const Call& call) const override {
    for (int64_t i = 0; i < call["x"].numel(); ++i)
      call["out"].as<float>()[i] = factor_ * call["x"].as<float>()[i];
  }

 private:
  float factor_;
};

KernelInfo named(const char* name) { return {.name = name, .operators = "twice", .device = DeviceKind::cpu}; }

const Operator twice("twice", {input("x")}, describe_twice);

const KernelOf<Twice<right>> k0(named("right"));
const KernelOf<Twice<skips_the_tail>> k1(named("wrong.skips_the_tail"));
const KernelOf<Twice<adds_to_output>> k2(named("wrong.adds_to_output"));
const KernelOf<Twice<trusts_workspace>> k3(named("wrong.trusts_workspace"));
const KernelOf<Twice<writes_past_the_end>> k4(named("wrong.writes_past_the_end"));
const KernelOf<Twice<writes_before_the_start>> k5(named("wrong.writes_before_the_start"));
const KernelOf<Twice<overruns_workspace>> k6(named("wrong.overruns_workspace"));
const KernelOf<Twice<masks_by_multiplying>> k7(named("wrong.masks_by_multiplying"));
const KernelOf<Twice<works_in_its_input>> k8(named("wrong.works_in_its_input"));
const KernelOf<Twice<varies_in_the_last_bit>> k9(named("wrong.varies_in_the_last_bit"));
const KernelOf<Twice<throws>> k10(named("wrong.throws"));
const KernelOf<Configured> k11(named("wrong.in_one_configuration"));
const KernelOf<Twice<crashes>> k12(named("fatal.crashes"));
const KernelOf<Twice<hangs>> k13(named("fatal.hangs"));
const KernelOf<Twice<prints>> k14(named("fatal.only_prints"));

}  // namespace
