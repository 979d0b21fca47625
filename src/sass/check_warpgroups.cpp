// Finds serialised WGMMA and ignored setmaxnreg, which ptxas reports with only a remark.
#include <algorithm>
#include <map>

#include "sass/findings.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

bool waits_for_all_wgmma(const Instruction& each) {
  return each.is({"WARPGROUP"}) && each.has("DEPBAR") && !each.operands.empty() &&
         each.operands.back().is(Operand::Kind::kInteger) && each.operands.back().value == 0;
}

struct WgmmaUse {
  std::vector<int> all;
  std::vector<int> alone;  // issued with none in flight, and waited for before the next
};

// Groups the WGMMA instructions by their loop.
std::map<int, WgmmaUse> wgmma_uses(const Analysis& analysis) {
  std::map<int, WgmmaUse> uses;
  std::vector<int> in_flight;
  const auto use_of = [&](int i) -> WgmmaUse& {
    return uses[analysis.forest.owner_of[analysis.graph.block_of[i]]];
  };
  for (int i = 0; i < std::ssize(analysis.code); ++i) {
    if (analysis.code[i].is_warpgroup_mma()) {
      use_of(i).all.push_back(i);
      in_flight.push_back(i);
    } else if (waits_for_all_wgmma(analysis.code[i])) {
      if (in_flight.size() == 1) use_of(in_flight[0]).alone.push_back(in_flight[0]);
      in_flight.clear();
    }
  }
  return uses;
}

}  // namespace

void check_serialized_wgmma(const Analysis& analysis, KernelReport& report) {
  const std::string& remark = analysis.facts.wgmma_remark;
  std::vector<int> serial;
  for (const auto& [loop, use] : wgmma_uses(analysis)) {
    const bool each_alone = use.all.size() > 1 && use.alone.size() == use.all.size();
    if (each_alone || !remark.empty()) serial.insert(serial.end(), use.alone.begin(), use.alone.end());
  }
  if (serial.empty()) return;
  Finding& finding = add_finding(analysis, report, kSerializedWgmma, serial);
  finding.summary = concat("WGMMA is serialised: a full wait follows each of ",
                           counted(serial.size(), "instruction"), " ", placement(finding));
  finding.cause =
      remark.empty()
          ? "Either the source waits after each one, or ptxas added the waits. It does so when other "
            "instructions touch the accumulators while a WGMMA is in flight, when the pipeline crosses a "
            "function call or a divergent branch, or when registers run out; `ptxas -v` says which."
          : concat("ptxas says: \"", remark, "\".");
  finding.remedy =
      "Issue a tile's WGMMAs back to back between one warpgroup_arrive and one warpgroup_commit_batch, and "
      "touch the accumulators only after warpgroup_wait. Fence them with warpgroup_fence_operand, and keep "
      "calls (printf, assert, functions that aren't inlined) out of the kernel.";
}

// An ignored setmaxnreg leaves no trace in the machine code, so only the PTX can show it.
void check_setmaxnreg(const Analysis& analysis, KernelReport& report) {
  const auto reallocates = [](const Instruction& each) { return each.is({"USETMAXREG"}); };
  if (!analysis.facts.ptx_sets_registers || std::ranges::any_of(analysis.code, reallocates)) return;
  Finding& finding = add_finding(analysis, report, kIgnoredSetmaxnreg, {0});
  finding.summary = concat(
      "setmaxnreg was ignored: the PTX has it but the machine code has no USETMAXREG, so every warp keeps ",
      report.registers, " registers");
  finding.cause =
      analysis.facts.block_threads
          ? "ptxas drops it when a branch needs more registers than it asks for, when the kernel calls an "
            "external function such as printf, and under -G or -rdc."
          : "The kernel declares no block size, so ptxas can't determine its register count at entry.";
  finding.remedy =
      "Declare __launch_bounds__(threads, 1) (CuTe DSL: min_blocks_per_mp=1), remove external calls, and ask "
      "for at least as many registers as each branch needs.";
}

}  // namespace opsmith::sass
