#include "settings.h"

#include <bit>
#include <span>

#include "names.h"
#include "opsmith/registry.h"

namespace opsmith::sparse::expression {
namespace {

struct Range {
  const char* name;
  int64_t least, most;
  bool is_power_of_two = true;
  const char* format = "";  ///< that it belongs to
  int64_t usual = 0;

  bool allows(int64_t value) const {
    return value >= least && value <= most &&
           (!is_power_of_two || std::has_single_bit(static_cast<uint64_t>(value)));
  }
  Text rule() const { return Text(is_power_of_two ? "a power of two from " : "from ", least, " to ", most); }
};

constexpr Range kSchedule[] = {{"piece", 0, 1 << 20, false},    {"lanes", 1, 32},         {"splits", 1, 32},
                               {"threads", 32, 1024},           {"unroll", 1, 16},        {"vector", 1, 8},
                               {"together", 1, 1 << 20, false}, {"prefetch", 0, 1, false}};
constexpr Range kFormats[] = {{"sorted", -1, 1, false, "csr", -1},
                              {"width", 1, 1024, true, "ell", 8},
                              {"partitions", 1, 64, false, "hyb", 1},
                              {"widest", 1, 1024, true, "hyb", 64},
                              {"block", 1, 32, true, "bsr", 4}};

void copy_settings(std::span<const Range> ranges, const Config& from, Config& to) {
  for (const Range& range : ranges) {
    if (from.has(range.name) && !to.has(range.name)) to.add(range.name, from[range.name]);
  }
}

/// It is empty if the name isn't a format's.
Config parse_format(const std::string& text) {
  const std::string name = text.substr(0, text.find(':'));
  if (!std::ranges::count(kFormats, name, &Range::format)) return {};
  const Config given = Config::parse(text.c_str() + std::min(name.size() + 1, text.size()));
  Config format;
  for (const Range& range : kFormats) {
    if (range.format != name) continue;
    const int64_t value = given.get(range.name, range.usual);
    expect(range.allows(value), "formats: ", range.name, " is ", value, ", but must be ", range.rule());
    format.add(range.name, value);
  }
  expect(format.includes(given), "formats: '", text, "' has a setting that ", name, " lacks. It takes ",
         format.text());
  return format;
}

template <class Value>
const Value* find_for(const std::map<std::string, Value>& by_space, const std::string& space) {
  const auto found = by_space.find(by_space.contains(space) ? space : "");
  return found == by_space.end() ? nullptr : &found->second;
}

}  // namespace

Settings::Settings(const std::map<std::string, std::string>& given_formats,
                   const std::map<std::string, int64_t>& given_schedule) {
  for (const auto& [space, text] : given_formats) {
    const Config format = parse_format(text);
    if (!format.text().empty()) {
      formats[space] = format;
      continue;
    }
    const std::vector<const Kernel*> known = Registry::global().kernels(Registry::global().find("spmm"));
    const auto name_of = [](const Kernel* kernel) { return std::string_view(kernel->info.name); };
    expect(std::ranges::count(known, text.substr(0, text.find(':')), name_of) > 0, "formats: '", text,
           "' is not csr, ell, hyb or bsr, nor one of spmm's kernels: ", joined(known, ", ", name_of));
    kernels[space] = text;
  }
  for (const auto& [name, value] : given_schedule) {
    const Range* range = std::ranges::find(kSchedule, name, &Range::name);
    expect(range != std::end(kSchedule), "schedule: '", name, "' is not one of ",
           joined(kSchedule, ", ", &Range::name));
    expect(range->allows(value), "schedule: ", name, " is ", value, ", but must be ", range->rule());
    schedule.add(range->name, value);
  }
  const int64_t team = schedule.get("lanes", 1) * schedule.get("splits", 1);
  expect(team <= 32, "schedule: lanes × splits is ", team, ", but a warp has 32 threads");
}

Config Settings::for_space(const std::string& space, const Config& candidate) const {
  const Config* format = find_for(formats, space);
  Config whole = schedule;
  copy_settings(kSchedule, candidate, whole);
  copy_settings(kFormats, format ? *format : candidate, whole);
  return whole;
}

std::string Settings::kernel_for(const std::string& space) const {
  const std::string* kernel = find_for(kernels, space);
  return kernel ? *kernel : "";
}

void require_valid(const Config& config) {
  for (const auto ranges : {std::span<const Range>(kSchedule), std::span<const Range>(kFormats)}) {
    for (const Range& range : ranges)
      require(!config.has(range.name) || range.allows(config[range.name]), range.name, " must be ",
              range.rule());
  }
}

}  // namespace opsmith::sparse::expression
