// Repetition, presence and frequency penalties, from paged token ids. runtime/kernels/reference.py defines them.
#pragma once

#include <cstdint>
#include <vector>

namespace outrider {

struct PenalisedRow {
  int32_t row, table_start, length, prompt_len;
};

struct Strengths {
  float repetition, presence, frequency;
};

struct Penalise {
  float* logits;  // [any rows, vocab]
  const PenalisedRow* rows;
  const Strengths* strengths;
  const int32_t* block_ids;
  const int32_t* tokens;  // [blocks, block_size]
  int64_t count, vocab, block_size;
};

inline void penalise(const Penalise& op) {
#pragma omp parallel for schedule(dynamic) if (op.count > 1)
  for (int64_t i = 0; i < op.count; ++i) {
    // A token's mark is 0 if it is unseen, and otherwise 1 more than the times that it was generated. All marks are 0
    // between rows.
    static thread_local std::vector<int32_t> marks, seen;
    if (int64_t(marks.size()) < op.vocab) marks.resize(op.vocab);
    const PenalisedRow& row = op.rows[i];
    for (int32_t first = 0, entry = row.table_start; first < row.length; first += op.block_size, ++entry) {
      const int32_t* block = op.tokens + op.block_ids[entry] * op.block_size;
      for (int32_t offset = 0; offset < op.block_size && first + offset < row.length; ++offset) {
        int32_t& mark = marks[block[offset]];
        if (!mark) seen.push_back(block[offset]);
        mark += !mark + (first + offset >= row.prompt_len);
      }
    }
    const auto [repetition, presence, frequency] = op.strengths[i];
    for (const int32_t token : seen) {
      float& logit = op.logits[row.row * op.vocab + token];
      const float generated = marks[token] - 1;
      logit = (logit > 0 ? logit / repetition : logit * repetition) - frequency * generated - presence * (generated > 0);
      marks[token] = 0;
    }
    seen.clear();
  }
}

}  // namespace outrider
