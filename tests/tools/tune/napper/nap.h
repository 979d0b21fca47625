#pragma once

#include <opsmith/kernel.h>
#include <unistd.h>

inline constexpr float kFactor = 2;

template <int kMicroseconds, int kError = 0>
struct Nap : opsmith::Plan {
  void run(const opsmith::Context& /*context*/, const opsmith::Call& call) const override {
    if (kMicroseconds > 0) usleep(kMicroseconds);
    for (int64_t i = 0; i < call["x"].numel(); ++i) {
      call["out"].as<float>()[i] = kFactor * call["x"].as<float>()[i] + kError;
    }
  }
};
