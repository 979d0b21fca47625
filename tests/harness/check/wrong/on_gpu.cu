// Deliberately wrong kernels. The `fatal` family kills the context; only a sanitizer sees `subtle` faults.
#include "twice.h"

namespace {

using namespace opsmith;

constexpr int kThreads = 64;

__device__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void doubles(Arrays a) {
  if (const int64_t i = thread_index(); i < a.count) a.out[i] = 2 * a.x[i];
}

__global__ void doubles_unguarded(Arrays a) { a.out[thread_index()] = 2 * a.x[thread_index()]; }

__global__ void traps(Arrays /*a*/) { __trap(); }

__global__ void reads_and_discards(Arrays a) {
  const int64_t i = thread_index();
  const float value = static_cast<const volatile float*>(a.x)[i];
  if (i < a.count) a.out[i] = 2 * value;
}

__global__ void lacks_a_barrier(Arrays a) {
  __shared__ volatile float tile[kThreads];
  const int64_t i = thread_index();
  tile[threadIdx.x] = 1;
  const float from_the_other_warp = tile[(threadIdx.x + 32) % kThreads];
  if (i < a.count) {
    a.workspace[i] = from_the_other_warp;
    a.out[i] = 2 * a.x[i];
  }
}

template <void (*Kernel)(Arrays)>
void launch(const Arrays& a) {
  Kernel<<<ceil_div(a.count, kThreads), kThreads, 0, a.stream>>>(a);
}

void ignores_the_stream(const Arrays& a) { doubles<<<ceil_div(a.count, kThreads), kThreads>>>(a); }

void synchronises(const Arrays& a) {
  launch<doubles>(a);
  cudaStreamSynchronize(a.stream);
}

KernelInfo named(const char* name) { return {.name = name, .operators = "twice_on_gpu"}; }

const Operator twice("twice_on_gpu", {input("x")}, describe_twice);

const KernelOf<Twice<launch<doubles>>> k0(named("right"));
const KernelOf<Twice<ignores_the_stream>> k1(named("wrong.ignores_the_stream"));
const KernelOf<Twice<synchronises>> k2(named("wrong.synchronises"));
const KernelOf<Twice<launch<doubles_unguarded>>> k3(named("wrong.writes_past_the_end"));
const KernelOf<Twice<launch<traps>>> k4(named("fatal.traps"));
const KernelOf<Twice<launch<doubles>>> k5(named("fatal.very_well"));
const KernelOf<Twice<launch<reads_and_discards>>> k6(named("subtle.reads_and_discards"));
const KernelOf<Twice<launch<lacks_a_barrier>>> k7(named("subtle.lacks_a_barrier"));

}  // namespace
