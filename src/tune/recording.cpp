#include "tune/recording.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <iomanip>
#include <map>
#include <sstream>
#include <unordered_set>
#include <vector>

#include "core/fork.h"
#include "core/messages.h"
#include "core/overlap.h"
#include "core/problem_fields.h"
#include "core/words.h"
#include "opsmith/dispatcher.h"
#include "tune/recording_file.h"

namespace opsmith::tune {
namespace {

std::string toml_string(std::string_view text) { return (std::ostringstream() << std::quoted(text)).str(); }

Text toml_float(double value) {
  Text text(value);
  return std::strpbrk(text.c_str(), ".en") ? text : text.add(".0");
}

Text toml_tensor(const Layout& layout) {
  const int misalignment = layout.alignment % kMaxAlignment;
  require(misalignment % size_of(layout.dtype) == 0, "a tensor starts between two elements");
  Text text("{ shape = ", layout.shape, ", dtype = \"", layout.dtype, "\"");
  if (!layout.contiguous()) text.add(", strides = ", layout.strides);
  if (misalignment) text.add(", offset = ", misalignment / size_of(layout.dtype));
  return text.add(" }");
}

Text toml_option(const Parameter& parameter, const Value& value) {
  switch (value.kind) {
    case Value::Kind::integer:
      return parameter.kind == Parameter::Kind::flag ? Text(value.integer ? "true" : "false")
                                                     : Text(value.integer);
    case Value::Kind::integers:
      return Text(value.integers);
    case Value::Kind::number:
      if (value.number.imag == 0) return toml_float(value.number.real);
      return Text("{ real = ", toml_float(value.number.real), ", imag = ", toml_float(value.number.imag),
                  " }");
    case Value::Kind::word:
      return Text(toml_string(split(value.word).front()));
    case Value::Kind::dtype:
      return Text("\"", value.dtype, "\"");
    case Value::Kind::wanted:
      return Text("true");
    default:
      throw Unsupported("a workload file can't hold its prepared argument ", parameter.name);
  }
}

/// The input that is the very same tensor as this output, or null.
const char* replaced_input(const Call& call, const Problem& problem, int output) {
  for (int i = 0; i < call.op().parameter_count(); ++i) {
    if (i != output && problem.at(i).is_output_too &&
        same_elements(call.at(i).tensor, call.at(output).tensor)) {
      return call.op().parameter(i).name;
    }
  }
  return nullptr;
}

Text toml_entry(const Call& call, const Problem& problem) {
  Text text(RecordingFile::kEntryStart.data(), "\noperator = \"", call.op().name(), "\"\n");
  if (problem.deterministic()) text.add("deterministic = true\n");
  Text options;
  for (int i = 0; i < call.op().parameter_count(); ++i) {
    const Parameter& parameter = call.op().parameter(i);
    const Value& value = call.at(i);
    if (value.kind == Value::Kind::tensor) {
      const char* same =
          parameter.kind == Parameter::Kind::output ? replaced_input(call, problem, i) : nullptr;
      text.add("tensors.", parameter.name, " = ", same ? Text(toml_string(same)) : toml_tensor(value.tensor),
               "\n");
    } else if (value.kind != Value::Kind::none) {
      options.add("options.", parameter.name, " = ", toml_option(parameter, value), "\n");
    }
  }
  return text.add(options);
}

constexpr size_t kRememberedFiles = 16;

struct Recordings {
  ForkSafeMutex mutex;
  std::vector<RecordingFile*> running;
  /// A file is remembered after it stops, so that a block around each call doesn't read it again.
  std::map<std::string, RecordingFile> files;
  std::unordered_set<std::string> seen;
};
Recordings& recordings = *new Recordings;

void record(const Call& call, const Decision& decision) {
  if (!decision.plan) return;
  std::string key;
  encode(decision.problem, key);
  try {
    const std::lock_guard lock(recordings.mutex);
    if (recordings.running.empty() || !recordings.seen.insert(std::move(key)).second) return;
    recordings.running.back()->add(toml_entry(call, decision.problem).c_str());
  } catch (const Error& error) {
    warn(Text("not recording ", decision.problem, ": ", error.what()));
  }
}

bool record_as_the_environment_says() {
  try {
    if (const char* path = std::getenv("OPSMITH_RECORD"); path && *path) start_recording(path);
  } catch (const std::exception& error) {
    warn(Text("OPSMITH_RECORD: ", error.what()));
  }
  return true;
}

[[maybe_unused]] const bool started = record_as_the_environment_says();

}  // namespace

std::string start_recording(const std::string& path) {
  std::string absolute = std::filesystem::absolute(path);  // The program may change its working folder.
  const std::lock_guard lock(recordings.mutex);
  auto& running = recordings.running;
  RecordingFile& file = recordings.files.try_emplace(absolute, absolute).first->second;
  if (!std::ranges::count(running, &file)) file.open();
  running.push_back(&file);
  recordings.seen.clear();
  Dispatcher::global().set_observer(record);
  return absolute;
}

void stop_recording(const std::string& path) {
  const std::lock_guard lock(recordings.mutex);
  auto& running = recordings.running;
  RecordingFile& file = recordings.files.at(path);
  const auto last = std::find(running.rbegin(), running.rend(), &file);
  if (last != running.rend()) running.erase(std::next(last).base());
  if (!std::ranges::count(running, &file)) file.close();
  recordings.seen.clear();
  if (running.empty()) Dispatcher::global().set_observer(nullptr);
  if (recordings.files.size() > kRememberedFiles) {
    std::erase_if(recordings.files, [&](auto& each) { return !std::ranges::count(running, &each.second); });
  }
}

}  // namespace opsmith::tune
