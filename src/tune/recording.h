#pragma once

#include <string>

namespace opsmith::tune {

/// From now on, every thread's new problems are added to this workload file as they are met. Several
/// processes may share the file. Of the recordings that are running, the last to start takes the problems.
/// Returns the path to give `stop_recording`. Throws if the file can't be written, or holds anything else.
std::string start_recording(const std::string& path);
void stop_recording(const std::string& path);

}  // namespace opsmith::tune
