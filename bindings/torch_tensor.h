// What every call asks of a PyTorch tensor. PyTorch's libraries export functions that answer far sooner than
// its Python methods do, and those methods stand in for any function that is missing.
#pragma once

#include "dlpack.h"

namespace opsmith::python {

bool requires_grad(nb::handle tensor);
/// Whether its values are the negatives of those in its memory.
bool is_negated(nb::handle tensor);
/// For a tensor that was just allocated.
void* address_of(nb::handle tensor);

/// How many bytes of a tensor lie past the end of its storage. That happens to views of a storage that has
/// been freed or shrunk, as FSDP's are, and DLPack then gives their stale addresses.
int64_t bytes_past_storage(nb::handle tensor, const DLTensor& view);

}  // namespace opsmith::python
