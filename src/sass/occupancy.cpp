#include "sass/occupancy.h"

#include <cuda_occupancy.h>

#include <algorithm>

#include "sass/text.h"

namespace opsmith::sass {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kAssumedThreads = 256;  // fits whatever the register count

struct Multiprocessor {
  int sm;
  int threads;
  int shared_kib;
};

constexpr Multiprocessor kMultiprocessors[] = {
    {70, 2048, 96},  {75, 1024, 64},   {80, 2048, 164},  {86, 1536, 100},  {87, 1536, 164},  {89, 1536, 100},
    {90, 2048, 228}, {100, 2048, 228}, {103, 2048, 228}, {110, 1536, 228}, {120, 1536, 100}, {121, 1536, 100},
};

constexpr std::pair<unsigned, const char*> kLimitingFactors[] = {{OCC_LIMIT_REGISTERS, "registers"},
                                                                 {OCC_LIMIT_SHARED_MEMORY, "shared memory"},
                                                                 {OCC_LIMIT_WARPS, "warps"},
                                                                 {OCC_LIMIT_BLOCKS, "blocks"}};

cudaOccDeviceProp device_properties(const Multiprocessor& limits) {
  cudaOccDeviceProp device;
  device.computeMajor = limits.sm / 10;
  device.computeMinor = limits.sm % 10;
  device.maxThreadsPerBlock = 1024;
  device.maxThreadsPerMultiprocessor = limits.threads;
  device.regsPerBlock = device.regsPerMultiprocessor = 65536;
  device.warpSize = kWarpThreads;
  device.numSms = 1;
  device.sharedMemPerBlock = size_t{48} * 1024;
  device.sharedMemPerMultiprocessor = static_cast<size_t>(limits.shared_kib) * 1024;
  device.reservedSharedMemPerBlock = limits.sm >= 80 ? kReservedSharedBytes : 0;
  device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
  return device;
}

}  // namespace

int compute_capability(std::string_view arch) {
  if (!consume(arch, "sm_")) return 0;
  if (arch.ends_with('a') || arch.ends_with('f')) arch.remove_suffix(1);
  return arch.size() <= 3 ? static_cast<int>(parse_unsigned(arch, 10).value_or(0)) : 0;
}

std::optional<Occupancy> theoretical_occupancy(const KernelReport& kernel,
                                               std::optional<int> threads_per_block) {
  const auto* limits =
      std::ranges::find(kMultiprocessors, compute_capability(kernel.arch), &Multiprocessor::sm);
  if (limits == std::end(kMultiprocessors) || kernel.registers > 255) return std::nullopt;
  const cudaOccDeviceProp device = device_properties(*limits);
  const auto dynamic_shared = static_cast<size_t>(kernel.dynamic_shared_bytes.value_or(0));
  cudaOccFuncAttributes function;
  function.maxThreadsPerBlock = device.maxThreadsPerBlock;
  function.numRegs = kernel.registers;
  function.sharedSizeBytes = kernel.static_shared_bytes.value_or(0);
  function.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  function.maxDynamicSharedSizeBytes = dynamic_shared;

  Occupancy occupancy;
  occupancy.threads_per_block = threads_per_block.value_or(kAssumedThreads);
  occupancy.threads_assumed = !threads_per_block;
  const cudaOccDeviceState state;
  cudaOccResult result{};
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &function, &state,
                                              occupancy.threads_per_block,
                                              dynamic_shared) != CUDA_OCC_SUCCESS) {
    return std::nullopt;
  }
  occupancy.blocks_per_sm = result.activeBlocksPerMultiprocessor;
  occupancy.warps_per_sm =
      occupancy.blocks_per_sm * ((occupancy.threads_per_block + kWarpThreads - 1) / kWarpThreads);
  occupancy.max_warps_per_sm = limits->threads / kWarpThreads;
  for (const auto& [flag, name] : kLimitingFactors) {
    if ((result.limitingFactors & flag) != 0) occupancy.limited_by.emplace_back(name);
  }
  return occupancy;
}

}  // namespace opsmith::sass
