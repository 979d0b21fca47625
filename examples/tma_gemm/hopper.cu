// A kernel for Opsmith's own matmul: a Hopper GEMM in CuTe, for bfloat16 operands that are contiguous along
// K.
//
// Each block makes one 128 × N tile. A producer thread has TMA fill a ring of shared-memory stages, and two
// consumer warpgroups multiply them with WGMMA. Two barriers for each stage pass it back and forth:
//
//   producer:  wait empty[s] ─► start TMA into s ─► (the bytes arrive, and complete full[s])
//   consumers: wait full[s]  ─► multiply s       ─► arrive at empty[s]
#include <cutlass/arch/barrier.h>
#include <opsmith/gemm.h>

#include <cute/tensor.hpp>

// CuTe and Opsmith both have a Layout and a Tensor, so each is used in a scope of its own.
namespace device {
using namespace cute;
using Element = bfloat16_t;

constexpr int kTileM = 128;
constexpr int kDepth = 64;  // how much of K a stage holds: 128 bytes a row, the width of the swizzle
constexpr int kStages = 4;
constexpr int kConsumers = 256;
constexpr int kThreads = kConsumers + 32;

template <int kRows>
using StageShape = Shape<Int<kRows>, Int<kDepth>>;

// (row, depth, stage). The atom is 8 rows of 128 bytes, whose 16-byte chunks are permuted by XOR with the
// row, so that a column lies in all banks. TMA writes this pattern, and WGMMA reads it.
template <int kRows>
using RingLayout = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{},
                                          Shape<Int<kRows>, Int<kDepth>, Int<kStages>>{}));

template <int kTileN>
struct Shared {
  alignas(1024) ArrayEngine<Element, cosize_v<RingLayout<kTileM>>> a;  // the swizzle repeats every 1024 bytes
  alignas(1024) ArrayEngine<Element, cosize_v<RingLayout<kTileN>>> b;
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];
};

/// Describes a (rows, k) matrix to TMA, which gives zeros outside it: ragged edges need no code.
template <int kRows>
auto describe_to_tma(const void* data, int rows, int k, int64_t row_stride) {
  const Tensor matrix =
      make_tensor(static_cast<const Element*>(data), make_shape(rows, k), make_stride(row_stride, _1{}));
  return make_tma_atom(SM90_TMA_LOAD{}, matrix, RingLayout<kRows>{}(_, _, 0), StageShape<kRows>{});
}

/// What TMA copies from, (tile, step), and to, (tile, stage). The source holds coordinates, not addresses.
template <int kRows, class Tma, class Ring>
__device__ auto tma_tiles(const Tma& tma, int rows, int k, int block, const Ring& ring) {
  const Tensor steps =
      local_tile(tma.get_tma_tensor(make_shape(rows, k)), StageShape<kRows>{}, make_coord(block, _));
  return tma_partition(tma, _0{}, Layout<_1>{}, group_modes<0, 2>(ring), group_modes<0, 2>(steps));
}

template <int kTileN, class TmaA, class TmaB>
__global__ __launch_bounds__(kThreads) void product(const __grid_constant__ TmaA tma_a,
                                                    const __grid_constant__ TmaB tma_b,
                                                    opsmith::MatrixView out, int m, int n, int k) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kTileN>*>(memory);
  const Tensor a_ring = make_tensor(make_smem_ptr(shared.a.begin()), RingLayout<kTileM>{});
  const Tensor b_ring = make_tensor(make_smem_ptr(shared.b.begin()), RingLayout<kTileN>{});
  const int tiles_m = ceil_div(m, Int<kTileM>{});
  const int block_m = blockIdx.x % tiles_m, block_n = blockIdx.x / tiles_m;
  const int steps = ceil_div(k, Int<kDepth>{});

  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumers);
    cutlass::arch::fence_view_async_shared();  // so that TMA sees them
  }
  __syncthreads();

  // A barrier's phase flips on each lap of the ring. Waiting for the phase before the first returns at once.
  if (threadIdx.x == kConsumers) {
    auto [a_from, a_to] = tma_tiles<kTileM>(tma_a, m, k, block_m, a_ring);
    auto [b_from, b_to] = tma_tiles<kTileN>(tma_b, n, k, block_n, b_ring);
    for (int step = 0; step < steps; ++step) {
      const int stage = step % kStages;
      shared.empty[stage].wait((step / kStages + 1) % 2);
      shared.full[stage].arrive_and_expect_tx((kTileM + kTileN) * kDepth * sizeof(Element));
      auto& arrival = reinterpret_cast<uint64_t&>(shared.full[stage]);
      copy(tma_a.with(arrival), a_from(_, step), a_to(_, stage));
      copy(tma_b.with(arrival), b_from(_, step), b_to(_, stage));
    }
  }
  if (threadIdx.x >= kConsumers) return;

  // One instruction makes 64 × N sums. The two warpgroups lie one above the other.
  using GMMA::Major::K;
  using Instruction = std::conditional_t<kTileN == 128, SM90_64x128x16_F32BF16BF16_SS<K, K>,
                                         SM90_64x256x16_F32BF16BF16_SS<K, K>>;
  using TileShape = Shape<Int<kTileM>, Int<kTileN>>;
  const auto mma = make_tiled_mma(Instruction{}, Layout<Shape<_2, _1>>{});
  const auto thread = mma.get_slice(threadIdx.x);
  // (1, 1, depth / 16, stage): these fragments are descriptors of shared memory, and take no loads.
  const Tensor a = thread.make_fragment_A(thread.partition_A(a_ring));
  const Tensor b = thread.make_fragment_B(thread.partition_B(b_ring));
  Tensor sums = partition_fragment_C(mma, TileShape{});  // N / 2 registers
  clear(sums);

  for (int step = 0; step < steps; ++step) {
    const int stage = step % kStages;
    shared.full[stage].wait(step / kStages % 2);
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    gemm(mma, a(_, _, _, stage), b(_, _, _, stage), sums);
    warpgroup_commit_batch();
    warpgroup_wait<0>();  // meanwhile the other warpgroup keeps the tensor cores busy
    warpgroup_fence_operand(sums);
    shared.empty[stage].arrive();
  }

  // Partitioning a tensor of coordinates as the sums are tells each thread where its sums belong.
  const Tensor places = thread.partition_C(make_identity_tensor(TileShape{}));
  CUTE_UNROLL
  for (int i = 0; i < size(sums); ++i) {
    const int row = block_m * kTileM + get<0>(places(i)), column = block_n * kTileN + get<1>(places(i));
    if (row < m && column < n) *out.at<Element>({}, row, column) = Element(sums(i));
  }
}

template <int kTileN>
void launch(const opsmith::Gemm& gemm, const opsmith::GemmCall& call, cudaStream_t stream) {
  const int m = call.m, n = call.n, k = call.k;
  using TmaA = decltype(describe_to_tma<kTileM>(nullptr, 0, 0, 0));
  using TmaB = decltype(describe_to_tma<kTileN>(nullptr, 0, 0, 0));
  const auto kernel = product<kTileN, TmaA, TmaB>;
  constexpr int kBytes = sizeof(Shared<kTileN>);
  OPSMITH_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  kernel<<<ceil_div(m, kTileM) * ceil_div(n, kTileN), kThreads, kBytes, stream>>>(
      describe_to_tma<kTileM>(call.a.data, m, k, gemm.a.leading()),
      describe_to_tma<kTileN>(call.b.data, n, k, gemm.b.transposed().leading()), call.out, m, n, k);
}
}  // namespace device

using namespace opsmith;

class TmaGemm : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.gpu().hopper, "it needs a Hopper GPU, not ", problem.gpu().name);
    require(gemm.batches() == 1, "it takes one matrix, not a batch of ", gemm.batches());
    require(gemm.k > 0, "K is 0");
    require(gemm.out.dtype == DType::bfloat16, "it gives bfloat16, not ", gemm.out.dtype);
    for (const Matrix& operand : {gemm.a, gemm.b.transposed()}) {
      require(operand.row_major(), operand.argument, " isn't contiguous along K");
      require(operand.row_alignment() >= 16, operand.argument, " has rows aligned to ",
              operand.row_alignment(), " bytes, and TMA needs 16");
      require(operand.rows < 1 << 30 && operand.columns < 1 << 30, operand.argument, " is too large");
    }
    for (int tile_n : {256, 128}) offers.add({{"tile_n", tile_n}});
  }

  TmaGemm(const Problem& problem, Planner& planner)
      : gemm_(problem),
        launch_(planner.config()["tile_n"] == 256 ? device::launch<256> : device::launch<128>) {
    planner.uses_tensor_cores();
  }

  void run(const Context& context, const Call& call) const override {
    launch_(gemm_, gemm_.bind(call), context.stream);
  }

 private:
  Gemm gemm_;
  void (*launch_)(const Gemm&, const GemmCall&, cudaStream_t);
};
const KernelOf<TmaGemm> kernel({.name = "example.tma", .operators = "matmul"});
