// Tiles of a request's keys and values, brought from the paged cache into the shape of a matmul's right operand.
// An "operand" is a float, or a pair of bfloat16 where kMultipliesPairs.

constexpr int kKeyVectors = 4;
constexpr int kKeyTile = kKeyVectors * LANES;
constexpr int kSpan = 2 * LANES;  // elements of a head that one step takes

template <class Kv>
struct KeyTile {
  const Kv* keys[kKeyTile];  // past `count`, the request's last key again
  int first, count;
};

// Points `tile` at the keys from position `first` on, in a request that has `end` positions.
template <class Kv>
INLINE void find_keys(KeyTile<Kv>& tile, const PagedKv& kv, const int32_t* blocks, int64_t head, int first, int end) {
  const int start = std::min(first, end - 1), block_size = kv.block_size;
  tile.first = first, tile.count = std::min(end - first, kKeyTile);
  for (int i = 0, block = start / block_size, token = start % block_size; i < kKeyTile; ++i) {
    tile.keys[i] = static_cast<const Kv*>(kv.data) + kv.key_offset(blocks[block], head, token);
    if (i + 1 < tile.count && ++token == block_size) token = 0, ++block;
  }
}

// Fetches the next tile a head at a time, as this one is worked on. Blocks are too far apart for the
// hardware to guess, and a burst of prefetches would stall the arithmetic.
class Prefetcher {
 public:
  template <class Kv>
  Prefetcher(const KeyTile<Kv>& tile, const PagedKv& kv)
      : keys_(reinterpret_cast<const char* const*>(tile.keys)),
        to_value_(kv.key_to_value() * sizeof(Kv)),
        head_bytes_(kv.head_width * sizeof(Kv)),
        heads_(2 * tile.count) {}

  INLINE void step() {
    if (fetched_ >= heads_) return;
    const char* head = keys_[fetched_ / 2] + fetched_ % 2 * to_value_;
    for (int64_t line = 0; line < head_bytes_; line += 64) fetch_ahead(head + line, Cache::kSecond);
    ++fetched_;
  }

 private:
  const char* const* keys_;
  int64_t to_value_, head_bytes_, heads_, fetched_ = 0;
};

// With a bfloat16 cache, a span's two vectors are its even and its odd elements, which needs no shuffle.
template <class Kv>
constexpr bool kEvenAndOdd = std::is_same_v<Kv, BF16>;

INLINE Floats first_of_pairs(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_of_pairs(Words pairs) { return (Floats)(pairs & 0xffff0000); }

// Packs the upper halves of two vectors of floats into pairs of bfloat16.
INLINE Floats paired(Floats first, Floats second) { return (Floats)((Words)first >> 16 | ((Words)second & 0xffff0000)); }

// Loads kSpan elements as two vectors, in the order that suits a cache of Kv.
template <class Kv, bool kWhole, class T>
INLINE void load_span(Floats* to, const T* from, int64_t left) {
  if (!kWhole && left < kSpan) {
    T padded[kSpan] = {};
    std::memcpy(padded, from, left * sizeof(T));
    load_span<Kv, true>(to, padded, kSpan);
  } else if constexpr (kEvenAndOdd<Kv>) {
    to[0] = first_of_pairs(read<Words>(from)), to[1] = second_of_pairs(read<Words>(from));
  } else {
    to[0] = load(from), to[1] = load(from + LANES);
  }
}

// Loads the span at element `d` of a cached head, and scales it if it is int8.
template <bool kWhole, class Kv>
INLINE void load_cached(Floats* to, const Kv* head, int64_t d, int64_t dim) {
  load_span<Kv, kWhole>(to, head + d, dim - d);
  if constexpr (std::is_same_v<Kv, int8_t>) {
    const float scale = read<float>(head + dim + uint64_t(d) / kKvGroup * sizeof(float));
    to[0] *= scale, to[1] *= scale;
  }
}

template <class Kv, class T>
INLINE void store_span(T* to, Floats a, Floats b, int64_t left) {
  const Ints order = kEvenAndOdd<Kv> ? lane_index() / 2 + lane_index() % 2 * LANES : lane_index();
  store(to, __builtin_shuffle(a, b, order), left);
  if (left <= LANES) return;
  store(to + LANES, __builtin_shuffle(a, b, order + (kEvenAndOdd<Kv> ? LANES / 2 : LANES)), left - LANES);
}

// Loads a span of bfloat16 without converting it.
template <bool kWhole>
INLINE Floats load_pairs(const BF16* from, int64_t left) {
  if (kWhole || left >= kSpan) return read<Floats>(from);
  BF16 padded[kSpan] = {};
  std::memcpy(padded, from, left * sizeof(BF16));
  return read<Floats>(padded);
}

// Gathers a tile's keys, transposed, into [a head's operands][kKeyTile].
template <bool kWhole, class Kv>
INLINE void gather_keys(float* to, const KeyTile<Kv>& tile, int64_t dim, Prefetcher& prefetcher) {
  for (int first = 0; first < kKeyTile; first += LANES) {
    const Kv* const* keys = tile.keys + first;
    float* column = to + first;
    auto put = [&](Floats operands) { store(column, operands), column += kKeyTile; };
    for (int64_t d = 0; d < dim; d += kSpan) {
      Floats square[LANES];
      if constexpr (kEvenAndOdd<Kv>) {
        UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_pairs<kWhole>(keys[i] + d, dim - d);
        transpose(square);
        if constexpr (kMultipliesPairs<Kv>) {
          UNROLL for (int i = 0; i < LANES; ++i) put(square[i]);
        } else {
          UNROLL for (int i = 0; i < LANES; ++i) put(first_of_pairs((Words)square[i]));
          UNROLL for (int i = 0; i < LANES; ++i) put(second_of_pairs((Words)square[i]));
        }
      } else {
        UNROLL for (int half = 0; half < 2; ++half) {
          UNROLL for (int i = 0; i < LANES; ++i) {
            Floats span[2];
            load_cached<kWhole>(span, keys[i], d, dim);
            square[i] = span[half];
          }
          transpose(square);
          UNROLL for (int i = 0; i < LANES; ++i) put(square[i]);
        }
      }
      for (int i = 0; i < LANES / 4; ++i) prefetcher.step();
    }
  }
}

// Gathers a tile's values into [the tile's operands][padded dim]. A pair joins two keys that are half a tile apart.
template <bool kWhole, class Kv>
INLINE void gather_values(float* to, const KeyTile<Kv>& tile, const PagedKv& kv, Prefetcher& prefetcher) {
  constexpr int kOperands = kMultipliesPairs<Kv> ? kKeyTile / 2 : kKeyTile;
  const int64_t dim = kv.head_dim, to_value = kv.key_to_value();
  for (int key = 0; key < kOperands; ++key) {
    prefetcher.step();
    for (int64_t d = 0; d < dim; d += kSpan, to += kSpan) {
      Floats span[2], partner[2];
      load_cached<kWhole>(span, tile.keys[key] + to_value, d, dim);
      if constexpr (kMultipliesPairs<Kv>) {
        load_cached<kWhole>(partner, tile.keys[key + kOperands] + to_value, d, dim);
        span[0] = paired(span[0], partner[0]), span[1] = paired(span[1], partner[1]);
      }
      store(to, span[0]), store(to + LANES, span[1]);
    }
  }
}
