#include "jit/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <sstream>

#include "core/messages.h"
#include "jit/includes.h"
#include "opsmith/vendor/handle.h"
#include "opsmith/vendor/loader.h"

#define NVRTC(function) OPSMITH_VENDOR_FUNCTION(nvrtc, function)

namespace opsmith::jit {
namespace {

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) throw Error("NVRTC failed: ", NVRTC(nvrtcGetErrorString)(status));
}

Path nvrtc_path() { return vendor::path_of(vendor::Name::nvrtc).c_str(); }

std::string architecture_for(const Gpu& gpu) {
  if (gpu.hopper) return "sm_90a";
  int count = 0;
  check(NVRTC(nvrtcGetNumSupportedArchs)(&count));
  std::vector<int> known(count);
  check(NVRTC(nvrtcGetSupportedArchs)(known.data()));
  std::erase_if(known, [&](int capability) { return capability > gpu.capability; });
  require(!known.empty(), gpu.name, " is too old for NVRTC");
  const int newest = std::ranges::max(known);
  return (newest == gpu.capability ? "sm_" : "compute_") + std::to_string(newest);
}

/// Reads one of a program's outputs through the pair of functions that NVRTC has for it.
std::string output_of(nvrtcProgram program, nvrtcResult (*get_size)(nvrtcProgram, size_t*),
                      nvrtcResult (*get)(nvrtcProgram, char*)) {
  size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) check(get(program, bytes.data()));
  return bytes;
}

/// Returns true only if every path through the kernel's PTX reaches its first griddepcontrol.wait.
bool has_pdl_wait(std::string_view ptx, const std::string& symbol) {
  const size_t start = ptx.find(".entry " + symbol + "(");
  if (start == ptx.npos) return false;
  const std::string_view body = ptx.substr(start, ptx.find(".entry ", start + 1) - start);
  // ptxas may move a load through the read-only cache ahead of the wait.
  if (body.find("ld.global.nc") != body.npos) return false;
  std::istringstream words{std::string(body.substr(0, body.find(".func ")))};
  std::string passed;
  std::vector<std::string> labels;
  for (std::string previous, word; words >> word; previous = word, passed += word + " ") {
    if (word.starts_with("//")) std::getline(words, word);
    if (word == "ret;" || word == "exit;" || word.starts_with("brx")) return false;
    if (previous == "bra" || previous == "bra.uni") labels.push_back(word.substr(0, word.find(';')) + ":");
    if (!word.starts_with("griddepcontrol.wait")) continue;
    const auto is_passed = [&](const std::string& label) { return passed.find(label) != passed.npos; };
    return !previous.starts_with('@') && std::ranges::all_of(labels, is_passed);
  }
  return false;
}

}  // namespace

std::vector<std::string> nvrtc_options(const Gpu& gpu, const char* user_options) {
  // --no-cache turns off the driver's cache, which would hold a second copy.
  std::vector<std::string> options = {"-arch=" + architecture_for(gpu), "-std=c++20", "-lineinfo",
                                      "-default-device", "--no-cache"};
  std::istringstream words(user_options);
  for (std::string word; words >> std::quoted(word);) options.push_back(word);
  for (const Path& folder : installed_includes()) options.push_back("-I" + folder.native());
  return options;
}

std::string nvrtc_identity() {
  // NVRTC reports no patch number, so its size stands for that.
  std::error_code ignored;
  const auto size = std::filesystem::file_size(nvrtc_path(), ignored);
  return Text(vendor::version_of(vendor::Name::nvrtc), " ", size).c_str();
}

Binary run_nvrtc(const char* source, const char* name, const std::vector<std::string>& options) {
  // NVRTC opens this library by name, and so finds it in a Python package only if it is already loaded.
  const Text builtins("libnvrtc-builtins.so.", vendor::version_of(vendor::Name::nvrtc));
  dlopen(nvrtc_path().replace_filename(builtins.c_str()).c_str(), RTLD_LAZY);

  const auto start = std::chrono::steady_clock::now();
  nvrtcProgram program = nullptr;
  check(NVRTC(nvrtcCreateProgram)(&program, source, kProgramName, 0, nullptr, nullptr));
  const vendor::Handle<nvrtcProgram> owner(program, [](nvrtcProgram p) { NVRTC(nvrtcDestroyProgram)(&p); });
  check(NVRTC(nvrtcAddNameExpression)(program, name));
  std::vector<const char*> arguments(options.size());
  std::ranges::transform(options, arguments.begin(), [](const std::string& each) { return each.c_str(); });
  const nvrtcResult status =
      NVRTC(nvrtcCompileProgram)(program, static_cast<int>(arguments.size()), arguments.data());
  const Text log(output_of(program, NVRTC(nvrtcGetProgramLogSize), NVRTC(nvrtcGetProgramLog)).c_str());
  require(status != NVRTC_ERROR_BUILTIN_OPERATION_FAILURE, "NVRTC can't load ", builtins,
          ": pip install --force-reinstall 'nvidia-cuda-nvrtc==13.*'");
  expect<Error>(status == NVRTC_SUCCESS, "kernel ", name, " failed to compile (",
                NVRTC(nvrtcGetErrorString)(status), "):\n", log);
  if (log_level >= 1) {
    const auto elapsed = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
    print_line(
        Text("compiled ", name, " with ", options[0], " in ", elapsed, " ms", log.empty() ? "" : "\n", log));
  }

  const char* symbol = nullptr;
  check(NVRTC(nvrtcGetLoweredName)(program, name, &symbol));
  const std::string ptx = output_of(program, NVRTC(nvrtcGetPTXSize), NVRTC(nvrtcGetPTX));
  expect<Error>(ptx.find(std::string(".entry ") + symbol + "(") != ptx.npos, "NVRTC made no kernel for ",
                name,
                ": it must name a __global__ function, and the options must not ask for link-time code");
  const std::string cubin = output_of(program, NVRTC(nvrtcGetCUBINSize), NVRTC(nvrtcGetCUBIN));
  return {cubin.empty() ? ptx : cubin, symbol, has_pdl_wait(ptx, symbol)};
}

}  // namespace opsmith::jit
