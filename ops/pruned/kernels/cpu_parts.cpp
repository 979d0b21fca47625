// Blocks and 2:4 on one CPU thread. They gain nothing here, and let a decomposition be seen and tested
// without a GPU.
#include "../blocks.h"
#include "../requirements.h"
#include "../two_four.h"

namespace opsmith::sparse {
namespace {

/// Finishes each element from `sum(row of x, row of the weight)`.
template <class Sum>
void finish_all(const GemmCall& call, const Sum& sum) {
  for (int64_t row = 0; row < call.m; ++row) {
    for (int64_t feature = 0; feature < call.n; ++feature) call.finish({}, row, feature, sum(row, feature));
  }
}

float input(const GemmCall& call, int64_t row, int64_t column) {
  return column < call.k ? call.a.load<float>({}, row, column) : 0;
}

class BlocksOnCpu : public BlockPlan {
 public:
  using BlockPlan::BlockPlan;

  static void offer(const Problem& problem, Offers& offers) {
    require_one_matrix(Gemm(problem));
    for (const int side : {32, 64}) {
      for (const Choice& choice : choices(problem, offers.context(), side))
        offers.add(choice.tiling.config());
    }
  }

  void run(const Context& context, const Call& given) const override {
    const GemmCall call = start(context, given);
    const TilesView& blocks = BlockPlan::blocks(context, given);
    const int height = tiling().height;
    finish_all(call, [&](int64_t row, int64_t feature) {
      const int32_t* offsets = blocks.offsets + feature / height;
      float sum = 0;
      for (int64_t block = offsets[0]; block < offsets[1]; ++block) {
        const int64_t line = block * height + feature % height;
        const int64_t first_column = blocks.column_offsets[block];
        for (int i = 0; i < tiling().width && blocks.masks[line] != 0; ++i) {
          const float value = dense_stride() > 0 ? call.b.load<float>({}, feature, first_column + i)
                                                 : call.b.load<float>({}, line, i);
          sum += value * input(call, row, first_column + i);
        }
      }
      return sum;
    });
  }
};

class TwoFourOnCpu : public TwoFourPlan {
 public:
  using TwoFourPlan::TwoFourPlan;

  static void offer(const Problem& problem, Offers& offers) {
    require_one_matrix(Gemm(problem));
    offers.add({}, Offers::kNoEstimate + other_seconds(problem, offers.context()));
  }

 private:
  void multiply(const Context& /*context*/, const GemmCall& call,
                const MetadataView& metadata) const override {
    finish_all(call, [&](int64_t row, int64_t feature) {
      float sum = 0;
      for (int64_t slot = 0; slot < call.b.row_stride; ++slot) {
        const int64_t first = slot / 2 * 4;
        const auto [word, shift] = metadata.bit_address(feature, first);
        const uint32_t place = metadata.words[word] >> (shift + slot % 2 * 2) & 3;
        sum += call.b.load<float>({}, feature, slot) * input(call, row, first + place);
      }
      return sum;
    });
  }
};

const KernelOf<BlocksOnCpu> blocks(
    {.name = "cpu.blocks", .operators = "sparse_linear masked_linear", .device = DeviceKind::cpu, .rank = 5});
const KernelOf<TwoFourOnCpu> two_four(
    {.name = "cpu.two_four", .operators = "sparse_linear", .device = DeviceKind::cpu, .rank = 6});

}  // namespace
}  // namespace opsmith::sparse
