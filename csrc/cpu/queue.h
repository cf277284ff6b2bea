// Where kernel calls go. They run at once, or are recorded and later replayed on any batch, as a CUDA graph
// is. A small model's decoding step would otherwise spend a tenth of its time in the interpreter.
#pragma once

#include "kernels.h"

namespace outrider {

class Queue {
 public:
  using Batches = std::vector<Batch>;  // one for each cache group, of the same tokens

  Queue(const Kernels& kernels, bool recording) : kernels(kernels), recording_(recording) {}

  template <class Op>
  void issue(void (*Kernels::*member)(DType, const Op&), int dtype, Op op) {
    const auto kernel = kernels.*member;
    if (!recording_) return kernel(DType(dtype), op);
    calls_.push_back([=](const Batches& batches) { kernel(DType(dtype), on(batches, op)); });
  }

  // Runs the recorded calls on these batches. Every call has one row for each token, so only its row count changes.
  void replay(const Batches& batches) const {
    for (const auto& call : calls_) call(batches);
  }

  const Kernels& kernels;

 private:
  template <class Op>
  static Op on(const Batches& batches, Op op) {
    constexpr bool kHasBatch =
        std::is_same_v<Op, RopeStore> || std::is_same_v<Op, Attention> || std::is_same_v<Op, DeltaRule>;
    if constexpr (kHasBatch) op.batch = batches.at(op.batch.group);
    else op.rows = batches[0].tokens;
    return op;
  }

  bool recording_;
  std::vector<std::function<void(const Batches&)>> calls_;
};

}  // namespace outrider
