// A captured graph holds raw pointers and may be replayed at any time, so it shares ownership of the memory
// and code that it uses.
#pragma once

#include <memory>

#include "opsmith/context.h"

namespace opsmith {

/// If the context's stream is being captured, keeps `object` until that graph, and every executable graph
/// made from it, has been destroyed.
void keep_for_graph(const Context& context, std::shared_ptr<const void> object);

/// Returns workspace that the graph being captured owns. Calls on one stream run in order, so they share it.
void* graph_workspace(const Context& context, int64_t bytes);

/// Releases what destroyed graphs kept. CUDA reports a destruction on a thread that must not call CUDA.
void release_destroyed_graphs();
/// `notify`, which may be null, is called on that thread so that it can ask another thread to release.
void on_graph_destroyed(void (*notify)());

}  // namespace opsmith
