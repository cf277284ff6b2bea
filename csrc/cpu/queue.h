// Where kernel calls go. They run at once, or are recorded and later replayed on any batch, as a CUDA graph
// is. A small model's decoding step would otherwise spend a tenth of its time in the interpreter.
#pragma once

#include "kernels.h"

namespace outrider {

class Queue {
 public:
  Queue(const Kernels& kernels, bool recording) : kernels(kernels), recording_(recording) {}

  template <class Op>
  void issue(void (*Kernels::*member)(DType, const Op&), int dtype, Op op) {
    const auto kernel = kernels.*member;
    if (!recording_) return kernel(DType(dtype), op);
    calls_.push_back([=](const Batch& batch) { kernel(DType(dtype), on(batch, op)); });
  }

  // Every recorded call had a row for each token, and now has one for each of this batch's.
  void replay(const Batch& batch) const {
    for (const auto& call : calls_) call(batch);
  }

  const Kernels& kernels;

 private:
  template <class Op>
  static Op on(const Batch& batch, Op op) {
    constexpr bool kHasBatch =
        std::is_same_v<Op, RopeStore> || std::is_same_v<Op, Attention> || std::is_same_v<Op, DeltaRule>;
    if constexpr (kHasBatch) op.batch = batch;
    else op.rows = batch.tokens;
    return op;
  }

  bool recording_;
  std::vector<std::function<void(const Batch&)>> calls_;
};

}  // namespace outrider
