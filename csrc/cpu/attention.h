// Causal attention over the paged cache, with an online softmax. A task is one KV head and a run of
// one request's queries; it reads each key from memory once for all of them. Key tiles start at fixed
// positions, so a query's result does not depend on the queries beside it.

constexpr int kKeyTile = 32;
constexpr int kQueryRun = 32;
constexpr int kQueriesAtOnce = 4;  // what the registers hold
constexpr int kSpan = 2 * LANES;   // elements of a head that one step takes

// One query head. `query` and `out` are in the order of load_span.
struct Query {
  Floats sum;  // of exp(score - peak), by lane
  float peak;
  int oldest, position;  // the first and the last key that it sees
  float *query, *out;
};

template <class Kv>
struct KeyTile {
  const Kv* keys[kKeyTile];  // past `count`, the request's last key again
  int first, count;
};

// With a bfloat16 cache, a span's two vectors are its even and its odd elements, which needs no shuffle.
template <class Kv>
constexpr bool kEvenAndOdd = std::is_same_v<Kv, BF16>;

// kSpan elements as two vectors, in the order that suits a cache of Kv.
template <class Kv, bool kWhole, class T>
INLINE void load_span(Floats* to, const T* from, int64_t left) {
  if (!kWhole && left < kSpan) {
    T padded[kSpan] = {};
    std::memcpy(padded, from, left * sizeof(T));
    load_span<Kv, true>(to, padded, kSpan);
  } else if constexpr (kEvenAndOdd<Kv>) {
    to[0] = (Floats)(read<Words>(from) << 16), to[1] = (Floats)(read<Words>(from) & 0xffff0000);
  } else {
    to[0] = load(from), to[1] = load(from + LANES);
  }
}

// The span at element `d` of a cached head.
template <bool kWhole, class Kv>
INLINE void load_cached(Floats* to, const Kv* head, int64_t d, int64_t dim) {
  load_span<Kv, kWhole>(to, head + d, dim - d);
  if constexpr (std::is_same_v<Kv, int8_t>) {
    const float scale = read<float>(head + dim + uint64_t(d) / kKvGroup * sizeof(float));
    to[0] *= scale, to[1] *= scale;
  }
}

// Called for each span of a head, this fetches all of it. In int8, every other call fetches the scales.
template <class Kv>
INLINE void prefetch_cached(const Kv* head, int64_t d, int64_t width) {
  const bool to_the_end = std::is_same_v<Kv, int8_t> && d % (2 * kSpan);
  __builtin_prefetch(head + (to_the_end ? width - 1 : d));
}

template <class Kv, class T>
INLINE void store_span(T* to, Floats a, Floats b, int64_t left) {
  const Ints order = kEvenAndOdd<Kv> ? lane_index() / 2 + lane_index() % 2 * LANES : lane_index();
  store(to, __builtin_shuffle(a, b, order), left);
  if (left <= LANES) return;
  store(to + LANES, __builtin_shuffle(a, b, order + (kEvenAndOdd<Kv> ? LANES / 2 : LANES)), left - LANES);
}

// Turns a query's products with a tile, not yet summed across lanes, into weights. Returns the factor
// by which its earlier weights shrink.
INLINE float update_softmax(Query& query, Floats* products, int first_key, float* weights) {
  Floats scores[kKeyTile / LANES], peaks = splat(query.peak), sum = {};
  UNROLL for (int part = 0; part < kKeyTile / LANES; ++part) {
    const Ints key = first_key + part * LANES + lane_index();
    const Ints visible = (key >= query.oldest) & (key <= query.position);
    scores[part] = visible ? sum_each(products + part * LANES) : splat(-INFINITY);
    peaks = max(peaks, scores[part]);
  }
  const float peak = max_lanes(peaks);
  const Floats decay = exp(splat(query.peak - peak));
  UNROLL for (int part = 0; part < kKeyTile / LANES; ++part) {
    const Floats weight = exp(scores[part] - peak);
    store(weights + part * LANES, weight);
    sum += weight;
  }
  query.sum = fma(query.sum, decay, sum), query.peak = peak;
  return decay[0];
}

// Folds a tile into kCount queries. Blocks are too far apart for the hardware to guess, so it fetches
// `next` as it goes, a little at a time: a burst of prefetches would stall the arithmetic.
template <class Kv, int kCount, bool kWhole>
void attend_tile(Query* queries, const KeyTile<Kv>& tile, const KeyTile<Kv>& next, const PagedKv& kv) {
  const int64_t dim = kv.head_dim, width = kv.head_width, padded = round_up(dim, kSpan), to_value = kv.key_to_value();
  Floats products[kCount][kKeyTile];
  for (int key = 0; key < kKeyTile; key += 2) {
    Floats sums[kCount][2] = {};
    const float* query = queries->query;
    for (int64_t d = 0; d < dim; d += kSpan) {
      Floats k[2][2];
      UNROLL for (int i = 0; i < 2; ++i) {
        prefetch_cached(next.keys[key + i], d, width);
        load_cached<kWhole>(k[i], tile.keys[key + i], d, dim);
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int q = 0; q < kCount; ++q) {
          const Floats x = load(query + q * padded + d + half * LANES);
          UNROLL for (int i = 0; i < 2; ++i) accumulate(sums[q][i], x, k[i][half]);
        }
      }
    }
    UNROLL for (int q = 0; q < kCount; ++q) products[q][key] = sums[q][0], products[q][key + 1] = sums[q][1];
  }

  float weights[kCount][kKeyTile], decays[kCount];
  for (int q = 0; q < kCount; ++q) {
    decays[q] = update_softmax(queries[q], products[q], tile.first, weights[q]);
  }

  const Kv* const* ahead = next.keys;
  for (int64_t d = 0, ahead_d = 0; d < dim; d += kSpan) {
    Floats sums[kCount][2];
    UNROLL for (int q = 0; q < kCount; ++q) {
      UNROLL for (int half = 0; half < 2; ++half) sums[q][half] = load(queries[q].out + d + half * LANES) * decays[q];
    }
    for (int key = 0; key < tile.count; ++key) {
      prefetch_cached(*ahead + to_value, ahead_d, width);
      if ((ahead_d += kSpan) >= dim) ahead_d = 0, ++ahead;
      Floats v[2];
      load_cached<kWhole>(v, tile.keys[key] + to_value, d, dim);
      UNROLL for (int q = 0; q < kCount; ++q) {
        UNROLL for (int half = 0; half < 2; ++half) accumulate(sums[q][half], splat(weights[q][key]), v[half]);
      }
    }
    UNROLL for (int q = 0; q < kCount; ++q) {
      UNROLL for (int half = 0; half < 2; ++half) store(queries[q].out + d + half * LANES, sums[q][half]);
    }
  }
}

// The keys of positions from `first` on, in a request that has `end`.
template <class Kv>
INLINE void find_keys(KeyTile<Kv>& tile, const PagedKv& kv, const int32_t* blocks, int64_t head, int first, int end) {
  const int start = std::min(first, end - 1), block_size = kv.block_size;
  tile.first = first, tile.count = std::min(end - first, kKeyTile);
  for (int i = 0, block = start / block_size, token = start % block_size; i < kKeyTile; ++i) {
    tile.keys[i] = static_cast<const Kv*>(kv.data) + kv.key_offset(blocks[block], head, token);
    if (i + 1 < tile.count && ++token == block_size) token = 0, ++block;
  }
}

template <class T, class Kv, bool kWhole>
void attend_run(const Attention& op, int request, int64_t kv_head, int first_token) {
  static constexpr decltype(&attend_tile<Kv, 1, kWhole>) kByCount[kQueriesAtOnce] = {
      attend_tile<Kv, 1, kWhole>, attend_tile<Kv, 2, kWhole>, attend_tile<Kv, 3, kWhole>, attend_tile<Kv, 4, kWhole>};
  const PagedKv& kv = op.kv;
  const int64_t dim = kv.head_dim, padded = round_up(dim, kSpan);
  const int group = op.heads / kv.kv_heads, last_token = op.batch.query_starts[request + 1];
  const int tokens = std::min(kQueryRun, last_token - first_token), rows = tokens * group;
  const int first_position = op.batch.kv_lens[request] - (last_token - first_token), end = first_position + tokens;
  const int32_t* blocks = op.batch.block_ids + op.batch.table_starts[request];

  static thread_local std::vector<float> buffer;
  float* floats = scratch(buffer, rows * (2 * padded + sizeof(Query) / sizeof(float)));
  Query* queries = reinterpret_cast<Query*>(floats + 2 * rows * padded);
  auto oldest_key = [&](int position) { return op.window ? std::max(0, position + 1 - op.window) : 0; };
  for (int row = 0; row < rows; ++row) {
    const int64_t head = (first_token + row / group) * (op.heads + 2 * kv.kv_heads) + kv_head * group + row % group;
    const int position = first_position + row / group;
    // The peak is finite, so that a tile with no visible key changes nothing.
    Query& query = queries[row] = {
        Floats{}, -1e30f, oldest_key(position), position, floats + row * padded, floats + (rows + row) * padded};
    for (int64_t d = 0; d < dim; d += kSpan) {
      Floats span[2];
      load_span<Kv, kWhole>(span, static_cast<const T*>(op.qkv) + head * dim + d, dim - d);
      store(query.query + d, span[0] * op.scale), store(query.query + d + LANES, span[1] * op.scale);
    }
    std::fill_n(query.out, padded, 0.f);
  }

  KeyTile<Kv> tiles[2], *tile = tiles, *next = tiles + 1;
  const int first_key = oldest_key(first_position) / kKeyTile * kKeyTile;
  for (find_keys(*tile, kv, blocks, kv_head, first_key, end); tile->count > 0; std::swap(tile, next)) {
    find_keys(*next, kv, blocks, kv_head, tile->first + kKeyTile, end);
    for (int row = std::max(0, tile->first - first_position) * group; row < rows; row += kQueriesAtOnce) {
      kByCount[std::min(rows - row, kQueriesAtOnce) - 1](queries + row, *tile, *next, kv);
    }
  }

  for (int row = 0; row < rows; ++row) {
    const int64_t head = (first_token + row / group) * op.heads + kv_head * group + row % group;
    const float inverse = 1.f / sum_lanes(queries[row].sum), *out = queries[row].out;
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
  // Backwards, because a prompt's last queries see the most keys.
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = runs.size() * op.kv.kv_heads - 1; task >= 0; --task) {
    const auto [request, token] = runs[task / op.kv.kv_heads];
    attend(op, request, task % op.kv.kv_heads, token);
  }
}
