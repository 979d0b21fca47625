#pragma once

#include <string>

namespace opsmith::tune {

/// From now on, every thread's new problems are added to this workload file as they are met; to none if the
/// path is empty. Several processes may share the file. Returns the path that this one replaces.
/// Throws if the file can't be written, or holds anything but a recording.
std::string exchange_recording(const std::string& path);

}  // namespace opsmith::tune
