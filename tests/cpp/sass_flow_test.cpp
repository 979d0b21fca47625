// Loops and the data flow through the stack frame, on listings small enough to follow by eye.
#include <gtest/gtest.h>

#include "opsmith/sass.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

using Lines = std::vector<std::string>;

// `body` has a 256-byte frame, and `|` between its lines.
KernelReport with_frame(std::string body) {
  std::ranges::replace(body, '|', '\n');
  return analyze("LDC R1, c[0x0][0x28]\nVIADD R1, R1, 0xffffff00\n" + body).at(0);
}

Lines reported(const std::string& body, std::string_view kind, bool certain = true) {
  Lines lines;
  for (const Finding& finding : with_frame(body).findings) {
    if (finding.kind != kind || finding.certain != certain) continue;
    EXPECT_EQ(contains(finding.summary, "possibly"), !certain);
    for (const Site& site : finding.instructions) lines.push_back(site.text);
  }
  return lines;
}

Lines dead(const std::string& body) { return reported(body, "dead-local-store"); }
Lines possibly_dead(const std::string& body) { return reported(body, "dead-local-store", false); }

TEST(SassDeadStores, OtherSlotsMayBeRead) {
  EXPECT_EQ(dead("STL [R1], R4|STL [R1+0x4], R5|LDL R6, [R1+0x4]|EXIT"), Lines{"STL [R1], R4"});
}

TEST(SassDeadStores, OneByteReadKeepsAStore) {
  EXPECT_EQ(dead("STL.128 [R1], R4|LDL.U8 R6, [R1+0xf]|EXIT"), Lines{});
  EXPECT_EQ(dead("STL.128 [R1], R4|LDL.U8 R6, [R1+0x10]|EXIT").size(), 1);
}

TEST(SassDeadStores, OnlyASureOverwriteKills) {
  EXPECT_EQ(dead("STL [R1], R4|STL [R1], R5|LDL R6, [R1]|EXIT"), Lines{"STL [R1], R4"});
  EXPECT_EQ(dead("STL [R1], R4|@P0 STL [R1], R5|LDL R6, [R1]|EXIT"), Lines{});
  EXPECT_EQ(dead("STL [R1], R4|@P0 BRA `(.on)|STL [R1], R5|.on:|LDL R6, [R1]|EXIT"), Lines{});
}

TEST(SassDeadStores, AnEarlierLoadCountsOnlyRoundALoop) {
  EXPECT_EQ(dead("LDL R6, [R1]|STL [R1], R4|EXIT").size(), 1);
  EXPECT_EQ(dead(".top:|LDL R6, [R1]|STL [R1], R4|@P0 BRA `(.top)|EXIT"), Lines{});
}

TEST(SassDeadStores, TheTripCountBoundsAMovingPointer) {
  // The counter starts at 0x1000, written as a half, and takes 8 steps: the stores fill [0, 0x80).
  const std::string loop =
      "MOV R2, R1|HFMA2.MMA R3, -RZ, RZ, 0, 0.00048828125|.top:|IADD3 R3, R3, 0x200, RZ|"
      "ISETP.NE.AND P1, PT, R3, 0x2000, PT|STL.128 [R2], R4|IADD3 R2, R2, 0x10, RZ|@P1 BRA `(.top)|";
  EXPECT_EQ(dead(loop + "LDL R8, [R1+0x80]|EXIT").size(), 1);
  EXPECT_EQ(dead(loop + "LDL R8, [R1+0x7c]|EXIT"), Lines{});
  EXPECT_EQ(possibly_dead(loop + "LDL R8, [R1+0x7c]|EXIT"), Lines{});
}

TEST(SassDeadStores, AMaskBoundsAnIndex) {
  const std::string load = "LOP3.LUT R2, R0, 0x7, RZ, 0xc0, !PT|LEA R2, R2, R1, 0x2|LDL R6, [R2]|EXIT";
  EXPECT_EQ(dead("STL [R1+0x1c], R4|STL [R1+0x20], R5|" + load), Lines{"STL [R1+0x20], R5"});
}

TEST(SassDeadStores, AnUnresolvedAddressSaysPossibly) {
  for (const char* body :
       {"STL [R1], R4|LDL R6, [R9]|EXIT", "STL [R9], R4|LDL R6, [R1]|EXIT",
        "STL [R1], R4|LEA R2, R0, R1, 0x2|LDL R6, [R2+0x40]|EXIT", "STL [R1], R4|FADD R4, R4, R4"}) {
    EXPECT_EQ(dead(body), Lines{}) << body;
    EXPECT_EQ(possibly_dead(body).size(), 1) << body;
  }
  EXPECT_EQ(dead("STL [R9], R4|EXIT").size(), 1);
}

TEST(SassDeadStores, AnEscapedAddressKeepsStores) {
  for (const char* reader :
       {"IADD3 R2, P0, R1, c[0x0][0x20], RZ|LD.E R6, [R2.64]", "CALL.ABS.NOINC R8", "FROB R6, [R1]",
        "IADD3 R2, P0, R1, c[0x0][0x20], RZ|STS.64 [R0], R2|LD.E R6, [R10.64]"}) {
    const std::string body = concat("STL [R1+0x8], R4|", reader, "|EXIT");
    EXPECT_EQ(dead(body), Lines{}) << reader;
    EXPECT_EQ(possibly_dead(body), Lines{}) << reader;
  }
  EXPECT_EQ(dead("STL [R1+0x8], R4|LD.E R6, [R10.64]|EXIT").size(), 1);
}

TEST(SassDeadStores, ALostBranchMayLeadToAnyLoad) {
  EXPECT_EQ(dead("LDL R6, [R1]|STL [R1], R4|@P0 BRA 0x7f0000001230|EXIT"), Lines{});
}

TEST(SassLocalMemory, SpillsAreToldFromAnArrayInTheSameFrame) {
  const std::string body =
      "STL [R1], R4|STL [R1+0x40], R5|LEA R2, R0, R1, 0x2|LDL R6, [R2]|LDL.LU R5, [R1+0x40]|EXIT";
  EXPECT_EQ(reported(body, "local-array"), (Lines{"STL [R1], R4", "LDL R6, [R2]"}));
  EXPECT_EQ(reported(body, "register-spill"), (Lines{"STL [R1+0x40], R5", "LDL.LU R5, [R1+0x40]"}));
}

TEST(SassLocalMemory, ACalleeSaveIsNoSpill) {
  const auto spills = [](const std::string& body) { return reported(body, "register-spill", false).size(); };
  EXPECT_EQ(spills("STL [R1], R16|MOV R16, R4|LDL R16, [R1]|RET.ABS.NODEC R20 0x0"), 0);
  EXPECT_EQ(spills("BMOV.32.CLEAR R4, B6|STL [R1], R4|LDL R5, [R1]|BMOV.32 B6, R5|RET.ABS.NODEC R20 0x0"), 0);
  EXPECT_EQ(spills("MOV R16, R4|STL [R1], R16|LDL R16, [R1]|RET.ABS.NODEC R20 0x0"), 2);
  EXPECT_EQ(spills("STL [R1], R4|.top:|LDL R4, [R1]|@P0 BRA `(.top)|RET.ABS.NODEC R20 0x0"), 2);
  EXPECT_EQ(reported("STL [R1], R4|LDL.LU R4, [R1]|RET.ABS.NODEC R20 0x0", "register-spill").size(), 2);
}

TEST(SassGenericLoads, FlagsAndEmulatedAtomicsAreLeftAlone) {
  const auto loads = [](const std::string& body) {
    return reported(".top:|FFMA R8, R8, R8, R8|" + body + "|@P0 BRA `(.top)|EXIT", "generic-load").size();
  };
  EXPECT_EQ(loads("LD.E.64.STRONG.GPU R4, [R2.64]"), 0);
  EXPECT_EQ(loads("LD.E R4, [R2.64]|ATOM.E.CAS.STRONG.GPU PT, R5, [R2], R4, R5"), 0);
  EXPECT_EQ(loads("LD.E R4, [R2.64]|ATOM.E.CAS.STRONG.GPU PT, R5, [R6], R4, R5"), 1);
}

TEST(SassFloat64, AReusedRegisterIsNoFloat64Store) {
  const auto found = [](const std::string& store) {
    const std::string product = ".top:|LDG.E R4, [R2.64]|F2F.F64.F32 R4, R4|DMUL R4, R4, UR6|";
    return reported(product + store + "|@P0 BRA `(.top)|EXIT", "float64-in-loop").size();
  };
  EXPECT_EQ(found("@P1 STG.E.64 [R2.64], R4"), 0);
  EXPECT_EQ(found("@P1 F2F.F32.F64 R4, R4|@P1 STG.E [R2.64], R4"), 3);
  EXPECT_EQ(found("F2F.F32.F64 R6, R4|@P1 F2FP.F16.F32.PACK_AB R5, RZ, R6|@P1 STG.E.U16 [R2.64], R5"), 3);
}

TEST(SassLoops, ABarrierPollIsNoInnerLoop) {
  const KernelReport kernel = with_frame(
      ".top:|SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2+URZ], R3|@!P0 BRA `(.retry)|.ready:|FFMA R4, R5, R6, "
      "R4|STL [R1], R4|"
      "@P1 BRA `(.top)|EXIT|.retry:|SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2+URZ], R3|@!P0 BRA `(.retry)|BRA "
      "`(.ready)");
  ASSERT_EQ(kernel.loops.size(), 1);
  EXPECT_TRUE(kernel.loops[0].hot);
  EXPECT_TRUE(kernel.findings.at(0).in_inner_loop);
}

TEST(SassLoops, TheTensorCoreLoopIsTheHotOne) {
  const KernelReport kernel = with_frame(
      ".tile:|I2F.RP R7, R4|.k:|HGMMA.64x8x16.F32 R24, gdesc[UR8], R24, gsb0|@P0 BRA `(.k)|"
      ".edge:|LDG.E.U16 R4, [R2.64]|FCHK P0, R4, R5|STG.E.U16 [R2.64], R4|@P1 BRA `(.edge)|@P2 BRA "
      "`(.tile)|EXIT");
  ASSERT_EQ(kernel.loops.size(), 3);
  EXPECT_EQ(kernel.loops[1].depth, 2);
  EXPECT_TRUE(kernel.loops[1].hot);
  EXPECT_FALSE(kernel.loops[2].hot);
  EXPECT_TRUE(kernel.findings.empty());
}

}  // namespace
}  // namespace opsmith::sass
