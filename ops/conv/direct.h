// Convolution by its definition, an element at a time, for any dtype and strides, on the host or a GPU.
#pragma once

#include "convolution.h"
#include "opsmith/element.h"

namespace opsmith::conv {

/// An element of an Operand. In a weight, `outer` is the output channel.
struct Coordinate {
  int64_t outer, channel, depth, height, width;
};

/// Calls `function` with a `std::type_identity` of the C++ type of the factors.
template <class Function>
void visit_factor(DType dtype, Function&& function) {
  visit(dtype, [&]<class T>(std::type_identity<T> type) {
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 2 || std::is_same_v<T, int8_t>) function(type);
  });
}

/// Short runs are summed in the Accumulator, and their totals in this type, which keeps long sums accurate.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, Accumulator<T>, double>;

class Direct : Geometry {
 public:
  Direct(const Convolution& conv, const Call& call)
      : Geometry(conv),
        x_(conv.x, call),
        weight_(conv.weight, call),
        y_(conv.y, call),
        bias_(conv.bias, call),
        affine_(conv.affine, call),
        residual_(conv.residual, call),
        result_(conv.result(), call),
        direction_(conv.direction),
        activation_(conv.activation),
        result_dtype_(conv.result().dtype),
        elements_(conv.result().numel()),
        shape_(coordinate_of(conv.result().shape)),
        order_(coordinate_of(conv.result().packed(conv.result().format()).strides)) {}

  OPSMITH_HOST_DEVICE int64_t elements() const { return elements_; }

  /// The result's elements are numbered in the order of its format.
  OPSMITH_HOST_DEVICE Coordinate place(int64_t index) const {
    return {index / order_.outer, index / order_.channel % shape_.channel,
            index / order_.depth % shape_.depth, index / order_.height % shape_.height,
            index / order_.width % shape_.width};
  }

  /// One of `parts` shares of an element's sum. Only the weight gradient's sums are long enough to be shared.
  template <class T>
  OPSMITH_HOST_DEVICE Total<T> sum(Coordinate at, int part = 0, int parts = 1) const {
    if (direction_ == Direction::grad_weight) return sum_over_pixels<T>(at, part, parts);
    return sum_over_taps<T>(at);
  }

  /// Applies the epilogue and writes the element.
  template <class T>
  OPSMITH_HOST_DEVICE void finish(Coordinate at, Total<T> total) const {
    using A = Accumulator<T>;
    auto value = static_cast<A>(total);
    if (bias_.data) value += load_as<A>(bias_.data, result_dtype_, bias_.offset(at));
    if constexpr (std::is_floating_point_v<A>) {
      if (affine_.data) value = Affine<A>::load(affine_.data, out_channels, at.channel)(value);
      value = activate(activation_, value);
    }
    if (residual_.data) value += load_as<A>(residual_.data, result_dtype_, residual_.offset(at));
    store_as(result_.data, result_dtype_, result_.offset(at), value);
  }

 private:
  static Coordinate coordinate_of(const Dims& dims) { return {dims[0], dims[1], dims[2], dims[3], dims[4]}; }

  struct View {
    View(const Operand& operand, const Call& call)
        : data(operand.data(call)), strides(operand ? coordinate_of(operand.strides) : Coordinate{}) {}

    OPSMITH_HOST_DEVICE int64_t offset(Coordinate at) const {
      return at.outer * strides.outer + at.channel * strides.channel + at.depth * strides.depth +
             at.height * strides.height + at.width * strides.width;
    }
    template <class T>
    OPSMITH_HOST_DEVICE const T* at(Coordinate place) const {
      return static_cast<const T*>(data) + offset(place);
    }

    void* data;
    Coordinate strides;
  };

  template <class T>
  OPSMITH_HOST_DEVICE static Accumulator<T> dot(const T* a, int64_t a_stride, const T* b, int64_t b_stride,
                                                int64_t count) {
    using A = Accumulator<T>;
    A total = 0;
    for (int64_t i = 0; i < count; ++i)
      total += static_cast<A>(a[i * a_stride]) * static_cast<A>(b[i * b_stride]);
    return total;
  }

  /// The input position that an output position reads through a tap; negative if that is padding.
  OPSMITH_HOST_DEVICE static int64_t input_of(const Axis& axis, int64_t output, int64_t tap) {
    const int64_t input = output * axis.stride - axis.padding + tap * axis.dilation;
    return input < axis.in ? input : -1;
  }

  /// The output position that reads an input position through a tap; negative if none does.
  OPSMITH_HOST_DEVICE static int64_t output_of(const Axis& axis, int64_t input, int64_t tap) {
    const int64_t start = input + axis.padding - tap * axis.dilation;
    const int64_t output = axis.stride == 1 ? start : start / axis.stride;
    return output * axis.stride == start && output < axis.out ? output : -1;
  }

  template <class T>
  OPSMITH_HOST_DEVICE Total<T> sum_over_taps(Coordinate at) const {
    const bool forward = direction_ == Direction::forward;
    const auto source_of = [forward](const Axis& axis, int64_t position, int64_t tap) {
      return forward ? input_of(axis, position, tap) : output_of(axis, position, tap);
    };
    const int64_t written = (forward ? out_channels : in_channels) / groups;
    const int64_t summed = (forward ? in_channels : out_channels) / groups;
    const int64_t first = at.channel / written * summed;
    const View& source = forward ? x_ : y_;
    // Chosen field by field: given a choice of two Places, nvcc 13.0 leaves an omitted field undefined.
    const T* filter =
        weight_.at<T>({forward ? at.channel : first, forward ? 0 : at.channel % written, 0, 0, 0});
    const int64_t filter_stride = forward ? weight_.strides.channel : weight_.strides.outer;
    Total<T> total = 0;
    for (int64_t t = 0; t < depth.taps; ++t) {
      const int64_t d = source_of(depth, at.depth, t);
      for (int64_t r = 0; d >= 0 && r < height.taps; ++r) {
        const int64_t h = source_of(height, at.height, r);
        for (int64_t s = 0; h >= 0 && s < width.taps; ++s) {
          const int64_t w = source_of(width, at.width, s);
          if (w < 0) continue;
          total += dot(source.at<T>({at.outer, first, d, h, w}), source.strides.channel,
                       filter + weight_.offset({0, 0, t, r, s}), filter_stride, summed);
        }
      }
    }
    return total;
  }

  template <class T>
  OPSMITH_HOST_DEVICE Total<T> sum_over_pixels(Coordinate at, int part, int parts) const {
    constexpr int64_t kRun = 256;
    const int64_t channel = at.outer / (out_channels / groups) * (in_channels / groups) + at.channel;
    // The outputs from `first` to `last` of each row read the input, not its padding.
    const int64_t shift = at.width * width.dilation - width.padding;
    const int64_t first = shift < 0 ? ceil_div(-shift, width.stride) : 0;
    const int64_t reachable = ceil_div(width.in - shift, width.stride);
    const int64_t last = reachable < width.out ? reachable : width.out;
    Total<T> total = 0;
    for (int64_t row = part; row < batch * depth.out * height.out; row += parts) {
      const int64_t plane = row / height.out;
      const Coordinate out{plane / depth.out, at.outer, plane % depth.out, row % height.out, 0};
      const Coordinate in{out.outer, channel, input_of(depth, out.depth, at.depth),
                          input_of(height, out.height, at.height), shift};
      if (in.depth < 0 || in.height < 0) continue;
      const int64_t x_step = width.stride * x_.strides.width;
      for (int64_t q = first; q < last; q += kRun) {
        total += dot(x_.at<T>(in) + q * x_step, x_step, y_.at<T>(out) + q * y_.strides.width,
                     y_.strides.width, last - q < kRun ? last - q : kRun);
      }
    }
    return total;
  }

  View x_, weight_, y_, bias_, affine_, residual_, result_;
  Direction direction_;
  Activation activation_;
  DType result_dtype_;
  int64_t elements_;
  Coordinate shape_, order_;
};

}  // namespace opsmith::conv
