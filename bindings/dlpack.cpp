#include "dlpack.h"

#include <cuda_runtime_api.h>

#include "cuda/device.h"
#include "opsmith/error.h"

namespace opsmith::python {
namespace {

constexpr DLDataType kDataTypes[kDTypeCount] = {
    {kDLFloat, 64, 1},        {kDLFloat, 32, 1},      {kDLFloat, 16, 1}, {kDLBfloat, 16, 1},
    {kDLFloat8_e4m3fn, 8, 1}, {kDLFloat8_e5m2, 8, 1}, {kDLInt, 8, 1},    {kDLUInt, 8, 1},
    {kDLInt, 32, 1},          {kDLInt, 64, 1},        {kDLBool, 8, 1},   {kDLComplex, 64, 1},
    {kDLComplex, 128, 1},
};

DType dtype_of(DLDataType type) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (kDataTypes[i].code == type.code && kDataTypes[i].bits == type.bits && type.lanes == 1) {
      return static_cast<DType>(i);
    }
  }
  const Text name = type.code <= kDLFloat ? Text(type.code == kDLInt    ? "int"
                                                 : type.code == kDLUInt ? "uint"
                                                                        : "float",
                                                 type.bits)
                                          : Text("DLPack code ", type.code, " of ", type.bits, " bits");
  throw WrongType("has a dtype that Opsmith doesn't support: ", name);
}

template <class Managed>
constexpr const char* kCapsuleName =
    std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";

template <class Managed>
Managed* unconsumed(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, kCapsuleName<Managed>)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, kCapsuleName<Managed>));
}

template <class Managed>
nb::object make_capsule(const Tensor& tensor, bool copied) {
  struct Export {
    Managed managed{};
    Tensor tensor;
  };
  auto* exported = new Export{.tensor = tensor};
  Managed& managed = exported->managed;
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {DLPACK_MAJOR_VERSION, 1};
    managed.flags =
        (tensor.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) | (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
  }
  managed.dl_tensor = {.data = tensor.data,
                       .device = dlpack_device(tensor.device),
                       .ndim = tensor.rank(),
                       .dtype = kDataTypes[static_cast<int>(tensor.dtype)],
                       .shape = &exported->tensor.shape[0],
                       .strides = &exported->tensor.strides[0],
                       .byte_offset = 0};
  managed.manager_ctx = exported;
  managed.deleter = [](Managed* self) {
    const std::unique_ptr<Export> owned(static_cast<Export*>(self->manager_ctx));
    // The consumer may have queued work on any stream, while the memory is freed in the order of one.
    release_on(owned->tensor.device, [&] { wait_for_device(owned->tensor.device); });
  };
  return nb::steal(PyCapsule_New(&managed, kCapsuleName<Managed>, [](PyObject* capsule) {
    if (Managed* unused = unconsumed<Managed>(capsule)) unused->deleter(unused);
  }));
}

/// Asks for the array's own memory, and settles for a copy if the producer can't give that.
nb::object call_dlpack(nb::handle array, nb::handle stream, bool& copied) {
  const nb::object method = array.attr("__dlpack__");
  const nb::tuple version = nb::make_tuple(DLPACK_MAJOR_VERSION, 1);
  try {
    return method("stream"_a = stream, "max_version"_a = version, "copy"_a = false);
  } catch (nb::python_error& error) {
    // The standard has named both of these for a copy that can't be avoided.
    copied = error.matches(PyExc_BufferError) || error.matches(PyExc_ValueError);
    if (!copied && !error.matches(PyExc_TypeError)) throw;
  }
  try {
    return method("stream"_a = stream, "max_version"_a = version);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return method("stream"_a = stream);  // a producer from before DLPack 1.0
  }
}

}  // namespace

Device device_of(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  expect<WrongType>(device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged,
                    "is on DLPack device type ", static_cast<int>(device.device_type),
                    ", not on the CPU or a CUDA GPU");
  return Device::cuda(device.device_id);
}

DLDevice dlpack_device(Device device) { return {device.is_cuda() ? kDLCUDA : kDLCPU, device.index}; }

TensorView view_of(const DLTensor& tensor) {
  expect(tensor.ndim <= kMaxRank, "has rank ", tensor.ndim, ", over the limit of ", kMaxRank);
  const DType dtype = dtype_of(tensor.dtype);
  const Device device = device_of(tensor.device);
  const Dims shape(tensor.shape, tensor.shape + tensor.ndim);
  expect<WrongType>(tensor.data || shape.product() == 0,
                    "has no memory: it is a fake, meta or wrapper tensor");
  return {tensor.strides ? Layout(dtype, device, shape, {tensor.strides, tensor.strides + tensor.ndim})
                         : Layout(dtype, device, shape),
          static_cast<char*>(tensor.data) + tensor.byte_offset};
}

Device producer_device(nb::handle array) {
  const nb::object pair = array.attr("__dlpack_device__")();
  return device_of({static_cast<DLDeviceType>(nb::cast<int>(nb::int_(pair[0]))), nb::cast<int>(pair[1])});
}

Imported import_array(nb::handle array, nb::handle stream) {
  // The capsule is never marked as consumed, so its own destructor releases the array.
  bool copied = false;
  nb::object capsule = call_dlpack(array, stream, copied);
  if (const auto* managed = unconsumed<DLManagedTensorVersioned>(capsule.ptr())) {
    expect<WrongType>(managed->version.major == DLPACK_MAJOR_VERSION, "uses DLPack version ",
                      managed->version.major, ", not ", DLPACK_MAJOR_VERSION);
    return {view_of(managed->dl_tensor), std::move(capsule),
            (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0,
            copied || (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0};
  }
  const auto* legacy = unconsumed<DLManagedTensor>(capsule.ptr());
  expect<WrongType>(legacy != nullptr, "has a __dlpack__ method that returns no DLPack capsule");
  return {.view = view_of(legacy->dl_tensor), .capsule = std::move(capsule), .copied = copied};
}

nb::object stream_argument(Device device, Stream stream) {
  if (!device.is_cuda()) return nb::none();
  return nb::int_(reinterpret_cast<intptr_t>(stream ? stream : cudaStreamLegacy));
}

nb::object export_tensor(const Tensor& tensor, bool versioned, bool copied) {
  return versioned ? make_capsule<DLManagedTensorVersioned>(tensor, copied)
                   : make_capsule<DLManagedTensor>(tensor, copied);
}

}  // namespace opsmith::python
