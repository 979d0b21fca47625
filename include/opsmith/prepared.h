#pragma once

#include "opsmith/config.h"
#include "opsmith/context.h"

namespace opsmith {

/// An argument whose structure is analysed once and used by many calls, such as a sparse matrix's pattern.
/// It owns the formats built from that structure; plans and the tuning store hold only their parameters.
class Prepared {
 public:
  /// One arrangement of the structure for a kernel.
  struct Format {
    virtual ~Format() = default;
  };

  Prepared();
  Prepared(const Prepared&) = delete;
  Prepared& operator=(const Prepared&) = delete;
  virtual ~Prepared();

  /// Equal for equal structures, in every process. It stands for the argument in a Problem.
  virtual uint64_t fingerprint() const = 0;
  virtual Device device() const = 0;
  /// Positive counts that decide which kernel is fastest. A tuned winner also serves the structures whose
  /// counts are close. If there are none, it serves only its own structure.
  virtual Dims statistics() const { return {}; }

  /// The format with this name and these parameters. On first use `make()` builds it with `new`; it may
  /// allocate and synchronise, so under graph capture a missing format is an Error that asks for a warm-up.
  template <class Make>
  const auto& format(const Context& context, const char* name, const Config& parameters,
                     const Make& make) const {
    const auto build = [](const void* function) -> Format* {
      return (*static_cast<const Make*>(function))();
    };
    return static_cast<const std::remove_pointer_t<decltype(make())>&>(
        find_format(context, Text(name, ":", parameters.text()), build, &make));
  }

 private:
  const Format& find_format(const Context& context, const Text& key, Format* (*build)(const void*),
                            const void* function) const;

  struct Formats;
  Formats* formats_;
};

}  // namespace opsmith
