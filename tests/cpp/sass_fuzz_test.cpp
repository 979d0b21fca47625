// Mutated listings are analysed or rejected, and never crash or hang. OPSMITH_FUZZ_RUNS lengthens the run.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <stdexcept>

#include "opsmith/sass.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr std::string_view kSeedListing = R"sass(.target sm_90a
.section .nv.info._Z1kPf,"",@"SHT_CUDA_INFO"
//----- nvinfo : EIATTR_MAX_THREADS
/*0038*/ .word 0x00000180
.section .text._Z1kPf,"ax",@progbits
//## File "k.cu", line 4 inlined at "k.cu", line 9
/*0000*/ LDC R1, c[0x0][0x28] ;
/*0010*/ VIADD R1, R1, 0xffffff00 ;
/*0020*/ MOV R2, R1 ;
/*0030*/ HFMA2.MMA R3, -RZ, RZ, 0, 0.00048828125 ;
.L_x_0:
/*0040*/ IADD3 R3, R3, 0x200, RZ ;
/*0050*/ ISETP.NE.AND P1, PT, R3, 0x2000, PT ;
/*0060*/ STL.128 [R2+-0x10], R4 (*"SpillRefill"*);
/*0070*/ LOP3.LUT R8, R0, 0x7, RZ, 0xc0, !PT ;
/*0080*/ IMAD R8, R8, 0x4, R1 ;
/*0090*/ @!P0 LDL.LU R9, [R8+UR4] ;
/*00a0*/ LDG.E.U16 R5, desc[UR6][R6.64+0x2] ;
/*00b0*/ FFMA R4, R5, R9.reuse, R4 ;
/*00c0*/ CALL.REL.NOINC `($div) ;
/*00d0*/ @P1 BRA `(.L_x_0) ;
/*00e0*/ BRX R4 -0xf0 (*"BRANCH_TARGETS .L_x_0,.L_x_1"*);
.L_x_1:
/*00f0*/ HGMMA.64x256x16.F32 R24, gdesc[UR8], R24, gsb0 ;
/*0100*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
/*0110*/ EXIT ;
$div:
/*0120*/ I2F.U64.RP R7, UR4 ;
/*0130*/ RET.REL.NODEC R6 0x0 ;
 Function second:
  REG:31 STACK:32 SHARED:400
Function : second
"0x7f1234560000","  SHF.R.U32.HI R0, RZ, 0x5, R1","3"
00007f12 34560010	STL [R0.X4], R2	7
@P0 BRA 0x7f1234560000
EXIT
BRA 0x7f1234560040
)sass";

class Mutator {
 public:
  std::string next() {
    std::string text(kSeedListing);
    for (size_t edits = 1 + below(6); edits > 0 && !text.empty(); --edits) edit(text);
    return text;
  }

 private:
  size_t below(size_t bound) { return random_() % bound; }

  // The stretch of `text` around a random place that holds none of the separators.
  std::pair<size_t, size_t> span(std::string_view text, std::string_view separators) {
    const size_t at = below(text.size());
    const size_t begin = text.find_last_of(separators, at) + 1;
    return {begin, std::min(text.find_first_of(separators, begin), text.size()) - begin};
  }

  void edit(std::string& text) {
    static const std::vector<std::string> extremes = {
        "0x7fffffff", "-0x80000000", "0xffffffffffffffff", "R255", "UR255", "", "1e308", "nan"};
    const size_t kind = below(8);
    if (kind == 0) {
      text[below(text.size())] = static_cast<char>(random_());
    } else if (kind == 1) {
      text.erase(below(text.size()), below(40));
    } else {
      const std::string_view separators = kind < 5 ? "\n" : " ,\n[]+";
      const auto [from, length] = span(kSeedListing, separators);
      const auto [to, replaced] = span(text, separators);
      text.replace(to, replaced,
                   kind == 7 ? extremes[below(extremes.size())] : kSeedListing.substr(from, length));
    }
  }

  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat
};

TEST(SassFuzz, MutatedListingsAreAnalysedOrRejected) {
  ASSERT_EQ(analyze(kSeedListing).size(), 2);
  const char* chosen = std::getenv("OPSMITH_FUZZ_RUNS");
  const int runs = leading_count(chosen != nullptr ? chosen : "").value_or(10000);
  Mutator mutator;
  int analysed = 0;
  for (int run = 0; run < runs; ++run) {
    const std::string text = mutator.next();
    try {
      for (const KernelReport& kernel : analyze(text)) {
        ASSERT_GE(kernel.stack_bytes, 0) << text;
        for (const Finding& finding : kernel.findings) ASSERT_FALSE(finding.instructions.empty()) << text;
      }
      ++analysed;
    } catch (const std::invalid_argument& error) {
      ASSERT_TRUE(contains(error.what(), "line")) << text;
    }
  }
  EXPECT_GT(analysed, runs / 5) << "too few mutants reach the analysis";
}

}  // namespace
}  // namespace opsmith::sass
