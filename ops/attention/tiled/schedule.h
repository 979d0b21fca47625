// The order of a tiled kernel's work. Long row blocks go first, within sections of heads that fit in L2.
#pragma once

#include "../call.h"

namespace opsmith::attention {

struct Item {
  int batch, head, block, split;
};

struct Schedule {
  int blocks;  ///< of rows, in each head
  int heads;   ///< in each of the batch
  int all_heads;
  int splits;
  int section_heads;  ///< The last section also takes what is left over.
  int sections;
  bool is_descending;  ///< whether the last row blocks are the longest

  OPSMITH_HOST_DEVICE int count() const { return all_heads * blocks * splits; }

  /// `order` lists the row blocks, if it isn't null.
  OPSMITH_HOST_DEVICE Item at(int index, const int32_t* order = nullptr) const {
    const int unsplit = index / splits;
    const int section = std::min(unsplit / (section_heads * blocks), sections - 1);
    const int first = section * section_heads, rest = unsplit - first * blocks;
    const int together = section == sections - 1 ? all_heads - first : section_heads;
    const int head = first + rest % together, place = rest / together;
    return {head / heads, head % heads,
            order           ? order[place]
            : is_descending ? blocks - 1 - place
                            : place,
            index % splits};
  }
};

}  // namespace opsmith::attention
