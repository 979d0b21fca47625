// Finds matrix products that use slower instructions than their architecture has.
#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "sass/findings.h"
#include "sass/occupancy.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr size_t kSmallestTileSide = 4;

struct OuterProduct {
  std::vector<int> instructions;
  size_t accumulators = 0;
  bool from_half = false;  // its fp32 factors were converted from 16 bits
};

// fp16 becomes fp32 by HADD2.F32, and bf16 by moving into the upper half of a word.
bool widens_half(const Instruction& each) {
  return (each.is({"HADD2"}) && each.has("F32")) || each.is({"PRMT"}) ||
         (each.is({"IMAD", "SHF", "LOP3"}) &&
          (contains(each.text, ", 0x10000,") || contains(each.text, ", 0x10, RZ") ||
           contains(each.text, ", 0xffff0000,")));
}

// In a register tile of a matrix product, one factor feeds a row of accumulators and the other a column,
// and rows times columns is the whole tile. A stencil reuses its operands too, but not in that pattern.
OuterProduct find_outer_product(const Analysis& analysis, const std::vector<int>& body,
                                std::string_view opcode) {
  using Factor = std::pair<int, std::int64_t>;  // the write that produced it, and which part of that
  struct Product {
    int instruction;
    Factor left;
    Factor right;
  };
  // This identifies a register's last write in the loop. Before any write, it is a unique negative number.
  std::array<int, kRegisterCount> written_at{};
  for (int reg = 0; reg < kRegisterCount; ++reg) written_at[reg] = -1 - reg;
  std::map<int, int> accumulator_of;  // the key is the instruction that wrote it
  std::map<Factor, std::set<int>> feeds;
  std::set<int> accumulators;
  std::vector<Product> products;
  for (const int i : body) {
    const auto sources = analysis.code[i].sources();
    const auto in_register = [&](size_t at) { return sources[at]->is(Operand::Kind::kRegister); };
    if (analysis.code[i].opcode == opcode && sources.size() == 3 && in_register(0) && in_register(1) &&
        in_register(2)) {
      const auto factor = [&](const Operand* each) {
        return Factor(written_at[each->reg], each->reg * 2 + each->value);
      };
      const int addend = written_at[sources[2]->reg];
      const int accumulator = accumulator_of[i] = accumulator_of.try_emplace(addend, addend).first->second;
      accumulators.insert(accumulator);
      products.push_back({i, factor(sources[0]), factor(sources[1])});
      feeds[products.back().left].insert(accumulator);
      feeds[products.back().right].insert(accumulator);
    }
    const auto [first, count] = analysis.code[i].written();
    std::fill_n(written_at.begin() + first, count, i);
  }

  OuterProduct found;
  found.accumulators = accumulators.size();
  const auto converted = [&](const Factor& factor) {
    return factor.first >= 0 && widens_half(analysis.code[factor.first]);
  };
  for (const Product& product : products) {
    const size_t rows = feeds[product.left].size();
    const size_t columns = feeds[product.right].size();
    if (std::min(rows, columns) < kSmallestTileSide || rows * columns != accumulators.size()) continue;
    found.instructions.push_back(product.instruction);
    found.from_half |= converted(product.left) && converted(product.right);
  }
  if (found.instructions.size() * 2 <= products.size()) found.instructions.clear();
  return found;
}

std::string_view fastest_path(int sm) {
  if (sm == 90) return "WGMMA (compile for sm_90a; cute::SM90_64xNxK atoms, fed by TMA)";
  if (sm / 10 == 10 || sm / 10 == 11) return "tcgen05.mma (cute::SM100_MMA atoms, fed by TMA)";
  return "mma.sync at its full depth (m16n8k16 for 16-bit types, m16n8k32 for 8-bit; cute::SM80_16x8xK "
         "atoms)";
}

void report_slow_path(const Analysis& analysis, const std::vector<int>& instructions, int sm,
                      std::string cause, KernelReport& report) {
  Finding& finding = add_finding(analysis, report, kSlowMatrixPath, instructions);
  finding.summary =
      concat("a matrix product runs on ", analysis.code[instructions[0]].opcode, ", although ", report.arch,
             " has a faster path: ", counted(instructions.size(), "instruction"), " ", placement(finding));
  finding.cause = std::move(cause);
  finding.remedy =
      concat("Use ", fastest_path(sm), ". This matters only if arithmetic, not memory, bounds the kernel.");
}

void check_tensor_core_kernel(const Analysis& analysis, int sm, KernelReport& report) {
  const bool has_asynchronous_mma = sm >= 90 && sm < 120;
  const auto is_slow = [&](const Instruction& each) {
    const bool half_depth = (each.has("1688") && !each.has("TF32")) || each.has("884") || each.has("8816");
    return each.is({"HMMA", "IMMA", "QMMA"}) && (has_asynchronous_mma || half_depth);
  };
  const auto is_fast = [&](const Instruction& each) { return each.is_tensor_core() && !is_slow(each); };
  if (std::ranges::any_of(analysis.code, is_fast)) return;
  std::vector<int> slow;
  for (int i = 0; i < std::ssize(analysis.code); ++i) {
    if (is_slow(analysis.code[i]) && analysis.forest.depth_of(analysis.graph.block_of[i]) > 0)
      slow.push_back(i);
  }
  if (slow.empty()) return;
  report_slow_path(
      analysis, slow, sm,
      has_asynchronous_mma
          ? "The kernel uses mma.sync or WMMA, the path of earlier GPUs, which can't reach this one's peak."
          : "The kernel uses an MMA shape of earlier GPUs, which does half the work an instruction or less.",
      report);
}

void check_scalar_kernel(const Analysis& analysis, int sm, KernelReport& report) {
  std::vector<int> slow;
  size_t float32_tile = 0;
  for (const LoopNode& loop : analysis.hot_loops) {
    const std::vector<int> body = analysis.body(loop);
    for (const std::string_view opcode : {"FFMA", "HFMA2", "IDP"}) {
      const OuterProduct product = find_outer_product(analysis, body, opcode);
      if (product.instructions.empty()) continue;
      if (opcode == "FFMA" && !product.from_half) {
        float32_tile = product.accumulators;
      } else {
        slow.insert(slow.end(), product.instructions.begin(), product.instructions.end());
      }
    }
  }
  if (!slow.empty()) {
    report_slow_path(analysis, slow, sm,
                     "The loop multiplies a register tile of 8- or 16-bit data without tensor cores.",
                     report);
  } else if (float32_tile > 0) {
    // No tensor-core instruction keeps fp32's accuracy, so this is a choice and not a fault.
    report.notes.push_back(concat(
        "The hot loop is an fp32 matrix product on FFMA, ", float32_tile,
        " accumulators a thread. Tensor cores are faster if TF32 or split operands are accurate enough."));
  }
}

}  // namespace

void check_matrix_path(const Analysis& analysis, KernelReport& report) {
  const int sm = compute_capability(report.arch);
  if (sm < 80) return;
  if (std::ranges::any_of(analysis.code, &Instruction::is_tensor_core)) {
    check_tensor_core_kernel(analysis, sm, report);
  } else {
    check_scalar_kernel(analysis, sm, report);
  }
}

}  // namespace opsmith::sass
