#include "tune/recording.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "core/messages.h"
#include "core/overlap.h"
#include "core/problem_fields.h"
#include "core/words.h"
#include "opsmith/dispatcher.h"

namespace opsmith::tune {
namespace {

constexpr std::string_view kTitle = "# Problems recorded by Opsmith, for `opsmith tune` and `opsmith bench`.";
constexpr std::string_view kVersion = "\nversion = 1\n";
constexpr uintmax_t kLargestFile = 64 << 20;  // as for reading a workload file

std::string toml_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char character : text) {
    if (character == '"' || character == '\\') quoted += '\\';
    quoted += character;
  }
  return quoted + '"';
}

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
  Text text("\n[[groups.recorded]]\noperator = \"", call.op().name(), "\"\n");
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

/// Adds an entry unless the file has it, and starts the file if it is new.
void append(const std::string& path, std::string_view entry) {
  const auto fail = [&] {
    return InvalidArgument("can't record problems in ", path, ": ", std::strerror(errno));
  };
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file < 0) throw fail();
  const std::unique_ptr<const int, void (*)(const int*)> closer(&file, [](const int* open) { close(*open); });
  expect(std::filesystem::is_regular_file(path), "can't record problems in ", path,
         ": it is not a plain file");
  flock(file, LOCK_EX);  // where there are no locks, the worst is a repeated entry

  std::error_code gone;
  const uintmax_t size = std::filesystem::file_size(path, gone);
  expect(gone || size + entry.size() <= kLargestFile, "can't record problems in ", path,
         ": it would be over the limit of ", kLargestFile >> 20, " MiB, so choose another file");
  std::ifstream reader(path, std::ios::binary);
  const std::string held(std::istreambuf_iterator<char>(reader), {});
  expect(held.empty() || held.starts_with(kTitle), "can't record problems in ", path,
         ": it holds something other than a recording, so choose another file");
  // One entry may be the start of another.
  if ((held + "\n").find(std::string(entry) + "\n") != held.npos && !held.empty()) return;
  const std::string added = (held.empty() ? std::string(kTitle).append(kVersion) : "").append(entry);
  if (::write(file, added.data(), added.size()) == std::ssize(added)) return;
  // Half an entry would make the whole file unreadable.
  if (ftruncate(file, std::ssize(held)) == 0) errno = ENOSPC;
  throw fail();
}

struct Recording {
  std::mutex mutex;
  std::string path;
  std::unordered_set<std::string> seen;
};
Recording& recording() {
  static Recording& instance = *new Recording;
  return instance;
}

void record(const Call& call, const Decision& decision) {
  if (!decision.plan) return;
  std::string key;
  encode(decision.problem, key);
  try {
    const std::lock_guard lock(recording().mutex);
    if (recording().path.empty() || !recording().seen.insert(std::move(key)).second) return;
    append(recording().path, toml_entry(call, decision.problem).c_str());
  } catch (const Error& error) {
    warn(Text("not recording ", decision.problem, ": ", error.what()));
  }
}

bool record_as_the_environment_says() {
  try {
    if (const char* path = std::getenv("OPSMITH_RECORD")) exchange_recording(path);
  } catch (const std::exception& error) {
    warn(Text("OPSMITH_RECORD: ", error.what()));
  }
  return true;
}

[[maybe_unused]] const bool started = record_as_the_environment_says();

}  // namespace

std::string exchange_recording(const std::string& path) {
  // The program may change its working folder.
  std::string absolute = path.empty() ? path : std::filesystem::absolute(path).string();
  const std::lock_guard lock(recording().mutex);
  if (!path.empty()) append(absolute, "");
  recording().seen.clear();
  Dispatcher::global().set_observer(path.empty() ? nullptr : record);
  return std::exchange(recording().path, std::move(absolute));
}

}  // namespace opsmith::tune
