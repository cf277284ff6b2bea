// The CPU kernels' arguments, and one table of entry points per instruction set.
//
// Every output element is summed in an order that depends on neither the batch nor the number of
// threads, so a token's logits are the same bits however it was scheduled.
#pragma once

// Library headers come before any `#pragma GCC target`, so their inline code stays portable.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __x86_64__
#include <immintrin.h>
#if __GNUC__ >= 11
#define HAS_AVX2_VNNI
#endif
#endif

namespace outrider {

enum class DType { kFloat32, kBFloat16, kFloat16 };

// Weights are packed in panels of 16 outputs: [panel][input][16], or in bfloat16
// [panel][input / 2][16][2]. Outputs are padded to a multiple of 64, and inputs to one of 2.
constexpr int kPanel = 16;

// A packed matrix, or one for each expert. If quantised, a weight is scale * (code - zero): see
// runtime/kernels/quantised.py. A panel's codes are [input / 4][16][4] at 8 bits. At 4 bits they are
// [input / 8][16][4], and byte i holds input i and, above it, input i + 4.
struct Weights {
  const void* values;
  const void* scales;    // [panel][group][16]: float16, or FP4's bytes; null if the values are floats
  const uint8_t* zeros;  // [panel][group][16], in 256ths of the codes' range
  const float* factors;  // [panel][16]; null unless the codes are FP4
  const int32_t* order;  // [inputs], the column of x that each takes, or -1; null if they are in order
  int64_t inputs;        // the number of inputs, with their padding
  int64_t bits, group;
};

enum class Gate { kSilu = 1, kGelu, kRelu, kSigmoid, kIdentity };

// Where a ragged batch's tokens lie: Batch in runtime/kernels/interface.py.
struct Batch {
  const int32_t *positions, *slots, *query_starts, *kv_lens, *table_starts, *block_ids;
  int64_t tokens, requests, group;
};

struct Linear {
  void* out;      // [rows, outputs], float32 if float_out
  const void* x;  // [rows, inputs]
  Weights weights;
  const void* bias;  // [outputs], or null
  int64_t rows, inputs, outputs;
  float scale;
  bool float_out, add;  // with `add`, the result is added to `out`
};

// Searches for each group's scale and zero: `search` in runtime/kernels/scale_search.py, which gives the settings.
struct Quantise {
  uint8_t* codes;           // [outputs, inputs]
  void* scales;             // float16 [outputs, inputs / group]
  uint8_t* zeros;           // [outputs, inputs / group]
  const void* weights;      // [outputs, inputs]
  const float* importance;  // [inputs]
  int64_t outputs, inputs, bits, group;
  std::vector<float> overshoots;
  int refits;
};

constexpr int kLargestGroup = 128;

struct RmsNorm {
  void* out;  // may be `x`
  const void* x;
  const float* gains;  // [groups, width]; with none, it only copies
  int64_t rows, groups, width, row_stride;
  float eps;
  bool add;
};

struct Gated {
  void* out;          // [rows, width]; may be `x`
  const void* x;      // [rows, width]
  const void* gates;  // [rows, gate_width], which is `width` or 1
  int64_t rows, width, gate_width, x_stride, gate_stride;
  Gate gate;
};

// Activation in runtime/kernels/interface.py.
struct Activation {
  Gate gate;
  bool has_halves;
  float limit, alpha;
};

// Routing in runtime/kernels/interface.py, with the two tensors of its Experts.
struct Router {
  int64_t chosen;
  bool renormalise, sigmoid;
  int64_t groups, chosen_groups;
  const float *score_biases, *weight_scales;  // [experts], or null
};

struct Experts {
  void* out;                             // [rows, hidden]
  const void* x;                         // [rows, hidden]
  const float* router_logits;            // [rows, experts]
  const void *gate_up_bias, *down_bias;  // [experts, outputs], or null
  Weights gate_up, down;
  int64_t rows, hidden, inner, experts;
  Activation activation;
  Router router;
  float scale;
  bool add;
};

constexpr int kKvGroup = 32;

// One layer of the cache: [block][K or V][kv_heads][block_size][head_width]. In int8, a head's
// codes are followed by a float32 scale for each kKvGroup of them.
struct PagedKv {
  void* data;
  int64_t block_stride, kv_heads, block_size, head_width, head_dim;

  bool is_int8() const { return head_width != head_dim; }
  int64_t key_offset(int64_t block, int64_t head, int64_t token) const {
    return block * block_stride + (head * block_size + token) * head_width;
  }
  int64_t key_to_value() const { return kv_heads * block_size * head_width; }
};

struct RopeStore {
  void* qkv;  // [tokens, heads + 2 * kv_heads, head_dim], rotated in place
  PagedKv kv;
  Batch batch;
  const float* gains;         // [norms, head_dim]: for q, k and v in turn
  const float* rotations;     // [position][cos, sin][half]
  const float* query_scales;  // [position], or null
  int64_t norms, heads, half;
  float eps;
  bool shares_kv;  // `qkv` has only the queries.
};

struct Attention {
  void* out;  // [tokens, heads, head_dim]
  const void* qkv;
  const float* sinks;  // [heads], or null
  PagedKv kv;
  Batch batch;
  int64_t heads, qkv_stride;
  float scale;
  int window;  // 0 for none
  bool causal;
};

constexpr int kCellPositions = 16, kConvWidth = 4;

// Where a recurrent layer keeps its requests' past: Cells in runtime/kernels/interface.py.
struct Cells {
  char* data;
  int64_t block_stride, block_bytes, state_blocks, log_blocks, layer;
};

// DeltaRule in runtime/kernels/interface.py has the equations.
struct DeltaRule {
  void* out;          // [tokens, value_heads, value_dim]
  const void* qkvz;   // [tokens, the heads of q, then of k, v and z]
  const void* ba;     // [tokens, 2, value_heads]; Mamba-2 has one row for both
  const float* conv;  // [kConvWidth, the channels of q, k and v], and then Mamba-2's bias
  const float *decay_rates, *step_biases, *gains;
  Cells cells;
  Batch batch;
  int64_t key_heads, value_heads, key_dim, value_dim;
  bool is_mamba;
  int64_t record;
  float eps, least_step, most_step;
};

struct SampleSettings {
  uint32_t key_low, key_high;
  int32_t top_k;
  float temperature, top_p, min_p;
};

constexpr int32_t kNoToken = -1;

struct Sample {
  int32_t* out;         // [rows]
  const float* logits;  // [rows, vocab]
  const SampleSettings* settings;
  int64_t rows, vocab;
};

struct Kernels {
  void (*linear)(DType, const Linear&);
  void (*experts)(DType, const Experts&);
  void (*rms_norm)(DType, const RmsNorm&);
  void (*gated)(DType, const Gated&);
  void (*rope_store)(DType, const RopeStore&);
  void (*attention)(DType, const Attention&);
  void (*delta_rule)(DType, const DeltaRule&);
  void (*quantise)(DType, const Quantise&);
  void (*sample)(const Sample&);
};

// These are weak, since a build for one processor leaves the others' tables out.
[[gnu::weak]] extern const Kernels kPortable, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni, kAvx512Bf16;

}  // namespace outrider
