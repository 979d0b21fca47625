// The tuning results under OPSMITH_CACHE. Each entry is a file, published by rename, so writers need no lock,
// a killed one leaves nothing half written, and damage to a file costs one entry.
#pragma once

#include "tune/entry.h"

namespace opsmith::tune {

/// The entries for a problem on a device, newest first. Damaged ones are left out, with a warning.
std::vector<Entry> find_entries(const std::string& problem, const std::string& device);
/// The entries of problems that are close to one with this likeness, nearest first.
std::vector<Entry> find_nearby_entries(const std::string& likeness, const std::string& device);
/// Replaces the entry for the same problem, device, selector and libraries. If the store can't be written,
/// it warns, and keeps the entry for the life of the process.
void save_entry(const Entry& entry);

/// Whether any entry is being kept that way.
bool has_unsaved_entries();

/// Every entry, one a line.
std::string export_store();

struct Merged {
  int added = 0;
  int kept = 0;  ///< the store's own were no older
  int unusable = 0;
};
/// Adds exported lines, warning of those that are unusable. Throws if the store can't be written.
Merged merge_into_store(std::string_view lines, const std::string& source);

/// Lets `find_entries` find exported lines for the life of the process. They are never written or exported.
void add_shipped_entries(std::string_view lines, const std::string& source);

}  // namespace opsmith::tune
