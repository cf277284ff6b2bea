// Causal attention over the paged cache, with an online softmax. A task is one KV head and a run of
// one request's queries; it reads each key once for all of them. Key tiles start at fixed positions,
// so a query's result does not depend on the queries beside it.

constexpr int kKeyTile = 32;
constexpr int kQueryRun = 32;

// One query head's running softmax: `sum` is the total of exp(score - peak) by lane.
struct Softmax {
  Floats sum;
  float peak;
};

// out = out * decay + weights . values, for kVectors vectors of a head.
template <int kVectors>
INLINE void add_values(float* out, const float* values, int64_t dim, const float* weights, int count,
                       Floats decay) {
  Floats sums[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(out + v * LANES) * decay;
  for (int key = 0; key < count; ++key, values += dim) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[v] = fma(splat(weights[key]), load(values + v * LANES), sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * LANES, sums[v]);
}

// Folds the first `count` keys of a tile into one query head. keys: [dim / LANES][kKeyTile][LANES].
INLINE void attend_tile(const float* query, const float* keys, const float* values, int64_t dim,
                        int count, Softmax& softmax, float* out) {
  Floats scores[kKeyTile / LANES], peaks = splat(softmax.peak);
  UNROLL for (int part = 0; part < kKeyTile / LANES; ++part) {
    Floats dots[LANES] = {};
    for (int64_t d = 0; d < dim; d += LANES) {
      const float* column = keys + d * kKeyTile + part * LANES * LANES;
      const Floats q = load(query + d);
      UNROLL for (int key = 0; key < LANES; ++key) dots[key] = fma(q, load(column + key * LANES), dots[key]);
    }
    scores[part] = lane_index() + part * LANES < count ? sum_each(dots) : splat(-INFINITY);
    peaks = max(peaks, scores[part]);
  }
  const float peak = max_lanes(peaks);
  const Floats decay = exp(splat(softmax.peak - peak));
  Floats sum = {};
  float weights[kKeyTile];
  UNROLL for (int part = 0; part < kKeyTile / LANES; ++part) {
    const Floats weight = exp(scores[part] - peak);
    store(weights + part * LANES, weight);
    sum += weight;
  }
  softmax = {fma(softmax.sum, decay, sum), peak};
  int64_t d = 0;
  for (; d + 8 * LANES <= dim; d += 8 * LANES) add_values<8>(out + d, values + d, dim, weights, count, decay);
  for (; d + 4 * LANES <= dim; d += 4 * LANES) add_values<4>(out + d, values + d, dim, weights, count, decay);
  for (; d < dim; d += LANES) add_values<1>(out + d, values + d, dim, weights, count, decay);
}

// Finds the keys of positions [first, first + kKeyTile) that lie before `end`; returns how many.
template <class T>
INLINE int find_keys(const T** keys, const PagedKv& kv, const int32_t* blocks, int64_t head, int first,
                     int end) {
  const int count = std::clamp(end - first, 0, kKeyTile), block_size = kv.block_size;
  for (int i = 0, block = first / block_size, token = first % block_size; i < count; ++i) {
    keys[i] = static_cast<const T*>(kv.data) + kv.key_offset(blocks[block], head, token);
    if (++token == block_size) token = 0, ++block;
  }
  return count;
}

template <class T>
void attend_run(const Attention& op, int request, int64_t kv_head, int first_token) {
  const PagedKv kv = op.kv;
  const int64_t group = op.heads / kv.kv_heads, head_dim = kv.head_dim, dim = round_up(head_dim, LANES);
  const int last_token = op.query_starts[request + 1];
  const int tokens = std::min(kQueryRun, last_token - first_token), rows = tokens * group;
  const int first_position = op.kv_lens[request] - (last_token - first_token), end = first_position + tokens;
  const int32_t* blocks = op.block_ids + op.table_starts[request];

  static thread_local std::vector<float> buffer;
  float* keys = scratch(buffer, 2 * (kKeyTile + rows) * dim + rows * sizeof(Softmax) / sizeof(float));
  float *values = keys + kKeyTile * dim, *queries = values + kKeyTile * dim, *outs = queries + rows * dim;
  Softmax* softmaxes = reinterpret_cast<Softmax*>(outs + rows * dim);

  const float scale = 1.f / std::sqrt(float(head_dim));
  for (int row = 0; row < rows; ++row) {
    const int64_t head = (first_token + row / group) * (op.heads + 2 * kv.kv_heads) + kv_head * group + row % group;
    for (int64_t d = 0; d < dim; d += LANES) {
      store(queries + row * dim + d, load(static_cast<const T*>(op.qkv) + head * head_dim + d, head_dim - d) * scale);
      store(outs + row * dim + d, Floats{});
    }
    softmaxes[row] = {Floats{}, -INFINITY};
  }

  const T* sources[kKeyTile];
  int count = find_keys(sources, kv, blocks, kv_head, 0, end);
  for (int first = 0; first < end; first += kKeyTile) {
    for (int key = 0; key < count; ++key) {
      for (int64_t d = 0; d < dim; d += LANES) {
        store(keys + d * kKeyTile + key * LANES, load(sources[key] + d, head_dim - d));
        store(values + key * dim + d, load(sources[key] + kv.key_to_value() + d, head_dim - d));
      }
    }
    count = find_keys(sources, kv, blocks, kv_head, first + kKeyTile, end);
    for (int key = 0; key < count; ++key) {  // blocks are too far apart for the hardware to guess
      for (int64_t d = 0; d < head_dim; d += 64 / sizeof(T)) {
        __builtin_prefetch(sources[key] + d, 0, 2);
        __builtin_prefetch(sources[key] + kv.key_to_value() + d, 0, 2);
      }
    }
    for (int token = std::max(0, first - first_position); token < tokens; ++token) {
      const int visible = std::min(kKeyTile, first_position + token + 1 - first);
      for (int row = token * group; row < (token + 1) * group; ++row) {
        attend_tile(queries + row * dim, keys, values, dim, visible, softmaxes[row], outs + row * dim);
      }
    }
  }

  for (int row = 0; row < rows; ++row) {
    const int64_t head = (first_token + row / group) * op.heads + kv_head * group + row % group;
    const float inverse = 1.f / sum_lanes(softmaxes[row].sum);
    for (int64_t d = 0; d < dim; d += LANES) {
      store(static_cast<T*>(op.out) + head * head_dim + d, load(outs + row * dim + d) * inverse, head_dim - d);
    }
  }
}

template <class T>
void attention(const Attention& op) {
  std::vector<std::pair<int, int>> runs;  // (request, first token)
  for (int request = 0; request < op.requests; ++request) {
    for (int token = op.query_starts[request]; token < op.query_starts[request + 1]; token += kQueryRun) {
      runs.emplace_back(request, token);
    }
  }
  // Backwards, because a prompt's last queries see the most keys.
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = runs.size() * op.kv.kv_heads - 1; task >= 0; --task) {
    const auto [request, token] = runs[task / op.kv.kv_heads];
    attend_run<T>(op, request, task % op.kv.kv_heads, token);
  }
}
