// Collects what tools print besides a function's instructions: resources, ptxas remarks and PTX.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith::sass {

struct FunctionFacts {
  std::optional<int> registers;
  std::optional<int> stack_bytes;
  std::optional<int> shared_section_bytes;  ///< From sm_90 on, this includes the driver's reserve.
  std::optional<int> shared_bytes;
  std::optional<int> block_threads;
  bool ptx_sets_registers = false;  ///< Its PTX has a setmaxnreg.
  std::string wgmma_remark;         ///< Why ptxas serialised its WGMMA.
};

/// Collects facts line by line. Each `read_*` that returns bool says whether the line was its kind.
class Metadata {
 public:
  /// Sets the architecture of the following lines. A fatbin repeats a function for each architecture.
  void set_arch(std::string_view arch) { arch_ = arch; }
  const std::string& arch() const { return arch_; }

  void enter_section(std::string_view name);
  void read_comment(std::string_view comment);
  void read_directive(std::string_view directive);
  bool read_resource_usage(std::string_view line);
  bool read_compiler_log(std::string_view line);
  void read_ptx(std::string_view line);

  FunctionFacts facts(const std::string& arch, const std::string& symbol) const;
  bool has_ptx() const { return has_ptx_; }

 private:
  FunctionFacts& current() { return by_arch_[{arch_, symbol_}]; }
  void read_attribute_word(std::string_view word);
  void read_embedded_ptx(std::string_view bytes);

  std::map<std::pair<std::string, std::string>, FunctionFacts> by_arch_;
  std::map<std::string, FunctionFacts> any_arch_;
  std::string arch_;
  std::string section_;
  std::string symbol_;
  std::string attribute_;
  std::string ptx_entry_;
  std::string ptx_line_;
  bool has_ptx_ = false;
};

}  // namespace opsmith::sass
