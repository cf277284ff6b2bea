// Rules out the tokens that a constraint does not allow. runtime/kernels/interface.py gives the layout.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace outrider {

struct Mask {
  float* logits;          // [rows, vocab]
  const int32_t* chosen;  // [rows]
  const uint32_t* masks;  // [masks, words]
  int64_t rows, vocab, words;
};

inline void mask(const Mask& op) {
#pragma omp parallel for schedule(dynamic) if (op.rows > 1)
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.chosen[row] < 0) continue;
    const uint32_t* words = op.masks + op.chosen[row] * op.words;
    for (int64_t first = 0; first < op.vocab; first += 32) {
      float* logits = op.logits + row * op.vocab + first;
      const int count = int(std::min<int64_t>(32, op.vocab - first));
      const uint32_t allowed = words[first / 32];
      // Nearly every word is all zeros or nearly all ones.
      if (!allowed) {
        std::fill_n(logits, count, -INFINITY);
        continue;
      }
      for (uint32_t banned = ~allowed & ~0u >> (32 - count); banned; banned &= banned - 1) {
        logits[__builtin_ctz(banned)] = -INFINITY;
      }
    }
  }
}

}  // namespace outrider
