#include "tune/migration.h"

namespace opsmith::tune {
namespace {

std::string renamed(const std::string& kernel) {
  return kernel == "cute.hopper" ? "cute.hopper_training" : kernel == "cpu" ? "cpu.two_passes" : kernel;
}

}  // namespace

std::optional<std::string> former_text_of(const std::string& problem) {
  const std::string op = problem.substr(0, problem.find('('));
  if ((op != "linear" && op != "gated_linear") || problem.find(", sums=") == problem.npos)
    return std::nullopt;
  return "_" + op + "_training" + problem.substr(op.size());
}

Entry migrated(Entry entry, const std::string& problem) {
  entry.problem = problem;
  Entry::Versions kernels;
  for (const auto& [kernel, version] : entry.kernels) kernels[renamed(kernel)] = version;
  entry.kernels = std::move(kernels);
  for (Entry::Place& place : entry.ranking) place.kernel = renamed(place.kernel);
  return entry;
}

}  // namespace opsmith::tune
