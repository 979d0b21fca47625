// Time is linear in a listing's size, whatever its shape.
#include <gtest/gtest.h>

#include <ctime>
#include <functional>
#include <iostream>

#include "opsmith/sass.h"
#include "sass/text.h"

namespace opsmith::sass {
namespace {

struct Shape {
  const char* name;
  std::function<std::string(int)> opening;  // the i-th piece, and its counterpart at the far end
  std::function<std::string(int)> closing = [](int) { return std::string(); };
};

std::string listing_of(const Shape& shape, size_t bytes) {
  std::string text = "MOV R1, c[0x0][0x28]\nIADD3 R1, R1, -0x1000, RZ\nMOV R2, R1\n";
  int pieces = 0;
  for (size_t closing = 0; text.size() + closing < bytes; ++pieces) {
    text += shape.opening(pieces);
    closing += shape.closing(pieces).size();
  }
  while (pieces-- > 0) text += shape.closing(pieces);
  return text + ".end:\nEXIT\n";
}

double processor_seconds(const std::string& text) {
  const std::clock_t start = std::clock();
  analyze(text);
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

TEST(SassScaling, TenTimesTheTextTakesAboutTenTimesAsLong) {
  const auto work = [](int i) {
    return concat("/*0010*/ STL [R2+", i % 1000 * 4, "], R4 ;  /* 0x0000000402007387 */\n",
                  "/*0010*/ LDL R5, [R1+", i % 700 * 4, "] ;  /* 0x0000000001057983 */\n",
                  "/*0010*/ FFMA R4, R5, R6, R4 ;  /* 0x0000000605047223 */\n");
  };
  const auto header = [&](int i) { return concat(".L", i, ":\n", work(i), "IADD3 R2, R2, 0x4, RZ\n"); };
  const auto latch = [](int i) { return concat("@P0 BRA `(.L", i, ")\n"); };
  const std::vector<Shape> shapes = {
      {"straight line", work},
      {"many kernels",
       [&](int i) { return concat("Function : k", i, "\n", header(0), work(i), latch(0), "EXIT\n"); }},
      {"loops in a row", [&](int i) { return header(i) + latch(i); }},
      {"nested loops", header, latch},
      {"early exits", [&](int i) { return work(i) + "@P0 BRA `(.end)\n"; }},
  };
  for (const Shape& shape : shapes) {
    const double small = processor_seconds(listing_of(shape, 1'000'000));
    const double large = processor_seconds(listing_of(shape, 10'000'000));
    std::cout << shape.name << ": " << small << " s for 1 MB, " << large << " s for 10 MB\n";
    EXPECT_LT(large, 30 * small) << shape.name;  // quadratic time would be 100
  }
}

}  // namespace
}  // namespace opsmith::sass
