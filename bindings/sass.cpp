// Hands the SASS analysis to Python as dicts, whose keys are the fields of opsmith._tools.inspect.records.
#include "opsmith/sass.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace opsmith::python {
namespace {

// A name taken from a listing may not be valid UTF-8.
nb::object to_python(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

nb::object to_python(const sass::InstructionMix& mix) {
  nb::dict counts;
  for (const auto& [opcode, count] : mix) counts[to_python(opcode)] = count;
  return counts;
}

nb::object to_python(const std::optional<sass::SourceLine>& source) {
  if (!source) return nb::none();
  return nb::make_tuple(to_python(source->file), source->line);
}

nb::object to_python(const std::optional<sass::Occupancy>& occupancy) {
  if (!occupancy) return nb::none();
  nb::dict fields;
  fields["threads_per_block"] = occupancy->threads_per_block;
  fields["threads_assumed"] = occupancy->threads_assumed;
  fields["blocks_per_sm"] = occupancy->blocks_per_sm;
  fields["warps_per_sm"] = occupancy->warps_per_sm;
  fields["max_warps_per_sm"] = occupancy->max_warps_per_sm;
  fields["limited_by"] = nb::tuple(nb::cast(occupancy->limited_by));
  return fields;
}

nb::object to_python(const sass::Site& site) {
  nb::dict fields;
  fields["offset"] = site.offset;
  fields["listing_line"] = site.listing_line;
  fields["text"] = to_python(site.text);
  fields["loop_depth"] = site.loop_depth;
  fields["source"] = to_python(site.source);
  return fields;
}

nb::object to_python(const sass::Loop& loop) {
  nb::dict fields;
  fields["offset"] = loop.offset;
  fields["depth"] = loop.depth;
  fields["instructions"] = loop.instructions;
  fields["innermost"] = loop.innermost;
  fields["hot"] = loop.hot;
  fields["source"] = to_python(loop.source);
  fields["mix"] = to_python(loop.mix);
  return fields;
}

nb::object to_python(const sass::Finding& finding);
nb::object to_python(const sass::KernelReport& kernel);

template <class Item>
nb::object to_python(const std::vector<Item>& items) {
  nb::list all;
  for (const Item& item : items) all.append(to_python(item));
  return nb::tuple(all);
}

nb::object to_python(const sass::Finding& finding) {
  nb::dict fields;
  fields["kind"] = finding.kind;
  fields["certain"] = finding.certain;
  fields["summary"] = to_python(finding.summary);
  fields["cause"] = to_python(finding.cause);
  fields["remedy"] = finding.remedy;
  fields["loop_depth"] = finding.loop_depth;
  fields["in_inner_loop"] = finding.in_inner_loop;
  fields["instructions"] = to_python(finding.instructions);
  return fields;
}

nb::object to_python(const sass::KernelReport& kernel) {
  nb::dict fields;
  fields["name"] = to_python(kernel.name);
  fields["symbol"] = to_python(kernel.symbol);
  fields["arch"] = to_python(kernel.arch);
  fields["instructions"] = kernel.instructions;
  fields["registers"] = kernel.registers;
  fields["registers_estimated"] = kernel.registers_estimated;
  fields["static_shared_bytes"] = kernel.static_shared_bytes;
  fields["dynamic_shared_bytes"] = kernel.dynamic_shared_bytes;
  fields["stack_bytes"] = kernel.stack_bytes;
  fields["occupancy"] = to_python(kernel.occupancy);
  fields["mix"] = to_python(kernel.mix);
  fields["loops"] = to_python(kernel.loops);
  fields["findings"] = to_python(kernel.findings);
  fields["notes"] = to_python(kernel.notes);
  return fields;
}

nb::list analyze_sass(std::string_view listing, std::string arch, std::optional<int> threads,
                      std::optional<int> dynamic_shared, std::string ptx, std::string compiler_log) {
  std::vector<sass::KernelReport> kernels;
  {
    const nb::gil_scoped_release unlocked;
    kernels = sass::analyze(
        listing, {std::move(arch), threads, dynamic_shared, std::move(ptx), std::move(compiler_log)});
  }
  return nb::list(to_python(kernels));
}

}  // namespace

void bind_sass(nb::module_& module) {
  module.def("analyze_sass", analyze_sass, "listing"_a, "arch"_a, "threads"_a.none(),
             "dynamic_shared"_a.none(), "ptx"_a, "compiler_log"_a);
  module.def("finding_kinds", sass::finding_kinds);
}

}  // namespace opsmith::python
