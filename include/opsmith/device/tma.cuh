// Copies by Hopper's Tensor Memory Accelerator (TMA). One thread issues each.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "opsmith/device/gemm_call.h"
#include "opsmith/device/tensor_map.h"

namespace opsmith::device {

inline constexpr auto kEvictNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

/// Loads the box at (column, row) of one matrix of a batch. Its bytes count towards `barrier`.
__device__ inline void tma_load(const TensorMap& map, uint64_t* barrier, void* to, int column, int row,
                                int inner = 0, int outer = 0) {
  cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kEvictNormal, to, column, row, inner, outer);
}

/// Loads a box into both CTAs of a cluster, at the same address in each.
__device__ inline void tma_load_multicast(const TensorMap& map, uint64_t* barrier, void* to, int column,
                                          int row, int inner = 0, int outer = 0) {
  cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, 0b11, kEvictNormal, to, column, row, inner, outer);
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
}

}  // namespace opsmith::device
