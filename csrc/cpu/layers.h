// The loop of Stage.forward in runtime/model/decoder.py, kernel for kernel. A small model's decoding
// step would otherwise spend a tenth of its time in the interpreter.
#pragma once

#include "kernels.h"

namespace outrider {

struct Matrix {
  const void *weights, *bias;
};

struct Layer {
  const void *attention_norm, *q_norm, *k_norm, *mlp_norm;
  Matrix qkv, attention_out, gate_up, down;
};

struct Layers {
  const Layer* layers;
  const std::vector<uintptr_t>& caches;  // one a layer
  void* residual;                        // [tokens, hidden]; the last layer's `narrow` is still to be added
  void *narrow, *middle, *wide;          // scratch: hidden, either half's inner width, and its first product's
  int64_t hidden, inner;
  RopeStore rope;
  Attention attention;
};

inline void run_layers(const Kernels& kernels, DType dtype, Layers op) {
  const int64_t tokens = op.rope.tokens, queries = op.rope.heads * op.rope.kv.head_dim;
  const int64_t keys = op.rope.kv.kv_heads * op.rope.kv.head_dim;
  const void* delta = nullptr;
  auto linear = [&](void* out, const void* x, Matrix matrix, int64_t inputs, int64_t outputs) {
    kernels.linear(dtype, {out, x, matrix.weights, matrix.bias, tokens, inputs, outputs, false});
  };
  auto normalise = [&](const void* weight) {
    kernels.add_rms_norm(dtype, {op.narrow, op.residual, delta, weight, tokens, op.hidden, op.rope.eps});
    delta = op.narrow;
  };
  for (size_t index = 0; index < op.caches.size(); ++index) {
    const Layer& layer = op.layers[index];
    op.rope.kv.data = op.attention.kv.data = reinterpret_cast<void*>(op.caches[index]);
    op.rope.q_norm = layer.q_norm, op.rope.k_norm = layer.k_norm;
    normalise(layer.attention_norm);
    linear(op.wide, op.narrow, layer.qkv, op.hidden, queries + 2 * keys);
    kernels.rope_store(dtype, op.rope);
    kernels.attention(dtype, op.attention);
    linear(op.narrow, op.middle, layer.attention_out, queries, op.hidden);
    normalise(layer.mlp_norm);
    linear(op.wide, op.narrow, layer.gate_up, op.hidden, 2 * op.inner);
    kernels.silu_mul(dtype, {op.middle, op.wide, tokens, op.inner});
    linear(op.narrow, op.middle, layer.down, op.inner, op.hidden);
  }
}

}  // namespace outrider
