// A captured graph holds bare addresses and may be replayed at any time, so it shares the ownership of what
// they point to.
#pragma once

#include <memory>

#include "opsmith/context.h"

namespace opsmith {

/// If the context's stream is being captured, keeps `object` until that graph, and every executable graph
/// made from it, has been destroyed.
void keep_for_graph(const Context& context, std::shared_ptr<const void> object);

/// Workspace that belongs to the graph being captured. Calls on one stream run in turn, so they share it.
void* graph_workspace(const Context& context, int64_t bytes);

/// Lets go of what destroyed graphs kept. CUDA reports those on a thread that may not call CUDA.
void release_destroyed_graphs();
/// `notify` is called on that thread, to have another thread do the releasing. Null for none.
void on_graph_destroyed(void (*notify)());

}  // namespace opsmith
