#pragma once

#include "dlpack.h"

namespace opsmith::python {

/// How many bytes of a PyTorch tensor lie past the end of its storage. That happens to views of a storage
/// that has been freed or shrunk, as FSDP's are, and DLPack then gives their stale addresses.
int64_t bytes_past_storage(nb::handle tensor, const DLTensor& view);

}  // namespace opsmith::python
