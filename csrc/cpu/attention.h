// Attention over the paged cache, with an online softmax. A task is one KV head and a run of
// one request's queries. It gathers each tile of keys once for all of them, and then both halves of
// attention are small matmuls. Tiles start at fixed positions, so a query's result does not depend on
// the queries beside it.

constexpr int kQueryRun = 64;
constexpr int kVectorsAtOnce = LANES == 16 ? 4 : 2;  // vectors that the registers hold for each of kTileRows queries

// The online softmax's state for one head of one query.
struct Query {
  Floats sum;  // the sum of exp(score - peak) in each lane
  float peak;
  int oldest, newest;  // the first and the last key that it sees
};

// Up to kTileRows queries, and the tile of keys that they attend to next. Heads are in the order of load_span.
struct TileWork {
  Query* queries;
  const float* operands;  // [queries][padded]; pairs of bfloat16 fill only half
  float* outs;            // [queries][padded]
  const float *keys, *values;
  int64_t padded;  // a head's elements, in whole spans
  int first_key;
  float scale;
};

// sums += left[kRows][steps] * right[steps][kVectors * LANES], a step at a time.
template <bool kPairs, int kRows, int kVectors>
INLINE void add_matmul(Floats (&sums)[kRows][kVectors], const float* left, int64_t left_stride, const float* right,
                        int64_t right_stride, int64_t steps, Prefetcher& prefetcher) {
  for (const float* end = left + steps; left != end; ++left, right += right_stride) {
    prefetcher.step();
    Floats row[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(right + v * LANES);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPairs) {
          sums[r][v] = DOT_BF16_PAIRS(sums[r][v], read<uint32_t>(left + r * left_stride) + Words{}, row[v]);
        } else {
          accumulate(sums[r][v], splat(left[r * left_stride]), row[v]);
        }
      }
    }
  }
}

// Turns a query's dot products with a tile's keys into softmax weights, in place. Returns the factor by which its
// earlier weights shrink.
template <bool kPairs>
INLINE float update_softmax(Query& query, float* dots, int first_key, float scale) {
  const bool sees_all = first_key >= query.oldest && first_key + kKeyTile - 1 <= query.newest;
  Floats scores[kKeyVectors], peaks = splat(query.peak), sum = {};
  UNROLL for (int v = 0; v < kKeyVectors; ++v) {
    scores[v] = load(dots + v * LANES) * scale;
    if (!sees_all) {
      const Ints key = first_key + v * LANES + lane_index();
      scores[v] = (key >= query.oldest) & (key <= query.newest) ? scores[v] : splat(-INFINITY);
    }
    peaks = max(peaks, scores[v]);
  }
  const float peak = max_lanes(peaks);
  const float decay = peak == query.peak ? 1.f : exp(splat(query.peak - peak))[0];
  Floats weights[kKeyVectors];
  UNROLL for (int v = 0; v < kKeyVectors; ++v) sum += weights[v] = exp(scores[v] - peak);
  query.sum = fma(query.sum, splat(decay), sum), query.peak = peak;

  if constexpr (kPairs) {
    auto rounded = [&](int v) { return (Floats)((Words)weights[v] + 0x8000); };
    UNROLL for (int v = 0; v < kKeyVectors / 2; ++v) {
      store(dots + v * LANES, paired(rounded(v), rounded(v + kKeyVectors / 2)));
    }
  } else {
    UNROLL for (int v = 0; v < kKeyVectors; ++v) store(dots + v * LANES, weights[v]);
  }
  return decay;
}

// Shrinks elements [d, d + kVectors * LANES) of the outputs, and adds the tile's values to them.
template <bool kPairs, int kRows, int kVectors>
INLINE void add_values(const TileWork& work, int64_t d, const float* weights, const float* decays,
                       Prefetcher& prefetcher) {
  float* outs = work.outs + d;
  const int64_t padded = work.padded;
  Floats sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = load(outs + r * padded + v * LANES) * decays[r];
  }
  add_matmul<kPairs>(sums, weights, kKeyTile, work.values + d, padded, kKeyTile >> kPairs, prefetcher);
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(outs + r * padded + v * LANES, sums[r][v]);
  }
}

template <bool kPairs, int kRows>
void attend_tile(const TileWork& work, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
  const int64_t padded = work.padded;
  alignas(64) float weights[kRows * kKeyTile];
  for (int key = 0; key < kKeyTile; key += kVectorsAtOnce * LANES) {
    Floats sums[kRows][kVectorsAtOnce];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) sums[r][v] = Floats{};
    }
    add_matmul<kPairs>(sums, work.operands, padded, work.keys + key, kKeyTile, padded >> kPairs, prefetcher);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectorsAtOnce; ++v) store(weights + r * kKeyTile + key + v * LANES, sums[r][v]);
    }
  }

  float decays[kRows];
  for (int r = 0; r < kRows; ++r) {
    decays[r] = update_softmax<kPairs>(work.queries[r], weights + r * kKeyTile, work.first_key, work.scale);
  }

  int64_t d = 0;
  for (; d + kVectorsAtOnce * LANES <= padded; d += kVectorsAtOnce * LANES) {
    add_values<kPairs, kRows, kVectorsAtOnce>(work, d, weights, decays, prefetcher);
  }
  if (d < padded) add_values<kPairs, kRows, 2>(work, d, weights, decays, prefetcher);
  shared_prefetcher = prefetcher;
}

template <class Kv, bool kWhole, class T>
INLINE void load_query(float* to, const T* head, int64_t dim) {
  for (int64_t d = 0; d < dim; d += kSpan) {
    if constexpr (kMultipliesPairs<Kv>) {
      store(to + d / 2, load_pairs<kWhole>(head + d, dim - d));
    } else {
      Floats span[2];
      load_span<Kv, kWhole>(span, head + d, dim - d);
      store(to + d, span[0]), store(to + d + LANES, span[1]);
    }
  }
}

template <class T, class Kv, bool kWhole>
void attend_run(const Attention& op, int request, int64_t kv_head, int first_token) {
  constexpr bool kPairs = kMultipliesPairs<Kv>;
  static constexpr void (*kByHeight[])(const TileWork&, Prefetcher&) = {
      attend_tile<kPairs, 1>, attend_tile<kPairs, 2>, attend_tile<kPairs, 3>,
      attend_tile<kPairs, 4>, attend_tile<kPairs, 5>, attend_tile<kPairs, kTileRows>};
  const PagedKv& kv = op.kv;
  const int64_t dim = kv.head_dim, padded = round_up(dim, kSpan);
  const int group = op.heads / kv.kv_heads, last_token = op.batch.query_starts[request + 1];
  const int tokens = std::min(kQueryRun, last_token - first_token), rows = tokens * group;
  const int first_position = op.batch.kv_lens[request] - (last_token - first_token);
  const int end = op.causal ? first_position + tokens : op.batch.kv_lens[request];
  const int32_t* blocks = op.batch.block_ids + op.batch.table_starts[request];

  static thread_local std::vector<float> buffer;
  float* keys = scratch(buffer, 2 * (kKeyTile + rows) * padded + rows * sizeof(Query) / sizeof(float));
  float *values = keys + kKeyTile * padded, *operands = values + kKeyTile * padded, *outs = operands + rows * padded;
  Query* queries = reinterpret_cast<Query*>(outs + rows * padded);
  std::fill_n(outs, rows * padded, 0.f);
  auto oldest_key = [&](int position) { return op.window ? std::max(0, position + 1 - op.window) : 0; };
  for (int row = 0; row < rows; ++row) {
    const int64_t token = first_token + row / group, head = kv_head * group + row % group;
    const int position = first_position + row / group;
    // The peak is finite, so that a tile with no visible key changes nothing.
    queries[row] = {Floats{}, -1e30f, oldest_key(position), op.causal ? position : end - 1};
    if (op.sinks) queries[row].peak = op.sinks[head], queries[row].sum[0] = 1;
    const T* query = static_cast<const T*>(op.qkv) + token * op.qkv_stride + head * dim;
    load_query<Kv, kWhole>(operands + row * padded, query, dim);
  }

  KeyTile<Kv> tiles[2], *tile = tiles, *next = tiles + 1;
  const int first_key = oldest_key(first_position) / kKeyTile * kKeyTile;
  for (find_keys(*tile, kv, blocks, kv_head, first_key, end); tile->count > 0; std::swap(tile, next)) {
    find_keys(*next, kv, blocks, kv_head, tile->first + kKeyTile, end);
    Prefetcher prefetcher(*next, kv);
    gather_keys<kWhole>(keys, *tile, dim, prefetcher);
    gather_values<kWhole>(values, *tile, kv, prefetcher);
    const int first_row = op.causal ? std::max(0, tile->first - first_position) * group : 0;
    for (int row = first_row; row < rows; row += kTileRows) {
      const TileWork work = {
          queries + row, operands + row * padded, outs + row * padded, keys, values, padded, tile->first, op.scale};
      kByHeight[std::min(rows - row, kTileRows) - 1](work, prefetcher);
    }
  }

  for (int row = 0; row < rows; ++row) {
    const int64_t head = (first_token + row / group) * op.heads + kv_head * group + row % group;
    const float inverse = 1.f / sum_lanes(queries[row].sum), *out = outs + row * padded;
    for (int64_t d = 0; d < dim; d += kSpan) {
      store_span<Kv>(static_cast<T*>(op.out) + head * dim + d, load(out + d) * inverse,
                     load(out + d + LANES) * inverse, dim - d);
    }
  }
}

template <class T, class Kv>
auto attend_run_for(int64_t head_dim) {
  return head_dim % kSpan ? attend_run<T, Kv, false> : attend_run<T, Kv, true>;
}

template <class T>
void attention(const Attention& op) {
  std::vector<std::pair<int, int>> runs;  // (request, first token)
  for (int request = 0; request < op.batch.requests; ++request) {
    for (int token = op.batch.query_starts[request]; token < op.batch.query_starts[request + 1]; token += kQueryRun) {
      runs.emplace_back(request, token);
    }
  }
  const auto attend = (op.kv.is_int8() ? attend_run_for<T, int8_t> : attend_run_for<T, T>)(op.kv.head_dim);
  // Tasks run backwards, because a prompt's last queries see the most keys.
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = runs.size() * op.kv.kv_heads - 1; task >= 0; --task) {
    const auto [request, token] = runs[task / op.kv.kv_heads];
    attend(op, request, task % op.kv.kv_heads, token);
  }
}
