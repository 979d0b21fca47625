// Describes one SASS instruction: its syntax, and the semantics that every analysis needs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sass/source_owner.h"

namespace opsmith::sass {

// R0..R255 and UR0..UR255 share one numbering, as do P0..P6, PT, UP0..UP6 and UPT.
inline constexpr int kFirstUniformRegister = 256;
inline constexpr int kRegisterCount = 512;
inline constexpr int kNoRegister = -1;
inline constexpr int kStackPointer = 1;
inline constexpr int kTruePredicate = 7;
inline constexpr int kInstructionBytes = 16;

struct Operand {
  enum class Kind : std::uint8_t {
    kRegister,
    kPredicate,
    kInteger,
    kFloat,
    kConstant,
    kMemory,
    kLabel,
    kOther
  };

  Kind kind = Kind::kOther;
  bool negated = false;       ///< -R0 or !P0.
  bool modified = false;      ///< |R0|, ~R0 or R0.H1_H1: not simply the register's value.
  int reg = kNoRegister;      ///< The register or predicate; for memory, the base.
  int uniform = kNoRegister;  ///< The second register of [R0+UR4].
  int scale = 1;              ///< The 4 of [R0.X4].
  std::int64_t value = 0;     ///< An integer (RZ is 0), a memory offset, or a float's binary64 bits.
  std::string label;

  bool is(Kind other) const { return kind == other; }
};

struct RegisterRange {
  int first = 0;
  int count = 0;
};

struct Instruction {
  std::string text;       ///< With single spaces, without address and semicolon.
  std::string opcode;     ///< "LDG"
  std::string modifiers;  ///< ".E.128"
  std::vector<Operand> operands;
  int guard = kTruePredicate;
  bool guard_negated = false;
  bool marked_spill = false;                ///< nvdisasm's "SpillRefill" annotation.
  std::vector<std::string> branch_targets;  ///< nvdisasm's annotation of an indirect branch.

  std::optional<std::uint64_t> address;
  int listing_line = 0;
  int source_file = -1;  ///< Index into the listing's files.
  int source_line = 0;
  SourceOwner source_owner = SourceOwner::kUnknown;

  bool is(std::initializer_list<std::string_view> opcodes) const;
  bool has(std::string_view modifier) const;
  bool predicated() const { return guard != kTruePredicate; }
  bool never_runs() const { return guard == kTruePredicate && guard_negated; }
  /// nvdisasm annotates spills. Other listings show them by the last-use hint on a refill.
  bool shows_spill() const { return marked_spill || has("LU"); }

  bool is_warpgroup_mma() const { return opcode.ends_with("GMMA"); }
  bool is_tensor_core() const { return opcode.ends_with("MMA"); }
  bool is_float64_arithmetic() const { return is({"DADD", "DMUL", "DFMA"}); }
  bool is_float32_arithmetic() const { return is({"FADD", "FMUL", "FFMA"}); }

  /// Returns the bytes that each thread moves in a load or store.
  int access_bytes() const;
  /// Returns the first operand in brackets, or null.
  const Operand* memory() const;
  RegisterRange written() const;
  /// Returns the operands after the results, without predicates.
  std::vector<const Operand*> sources() const;
};

bool is_known_opcode(std::string_view opcode);

/// Rewrites a CSV row with tabs between its cells and no-break spaces as spaces, and drops colour codes.
std::string plain_columns(std::string_view line);

/// Returns the line's instruction, with its address if the line gives one.
std::optional<Instruction> read_instruction_line(std::string_view line);

}  // namespace opsmith::sass
