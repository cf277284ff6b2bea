// Tiles of a matmul with float weights.

#ifdef DOT_BF16_PAIRS
template <class T>
constexpr bool kMultipliesPairs = std::is_same_v<T, BF16>;
#else
template <class T>
constexpr bool kMultipliesPairs = false;
#define DOT_BF16_PAIRS(sum, a, b) (sum)
#endif

// A strip is as many vectors wide as the registers hold. Memory is fastest when four panels stream at once.
constexpr int float_strip_vectors(int rows) {
  return rows == 1 ? kWidestStrip / LANES : rows == 2 || LANES == 16 ? 4 : 2;
}

template <class T>
struct Tile {
  const float* x;  // the tile's first row; pairs of bfloat16 where kMultipliesPairs
  int64_t x_stride;
  const T* weights;  // the strip's first vector
  const char* prefetch;  // advances by prefetch_step for each pair of inputs
  int64_t prefetch_step;
  Cache cache;
  int64_t row;
  const Strip& strip;
};

// Loads the weights of input `which` of a pair, for LANES outputs.
template <class T>
INLINE Floats load_weights(const T* pair, int which) {
  if constexpr (std::is_same_v<T, BF16>) {
    Words both = read<Words>(pair);
    return (Floats)(which ? both & 0xffff0000 : both << 16);
  } else {
    return load(pair + which * kPanel);
  }
}

template <class T>
constexpr int64_t weight_offset(int64_t column, int64_t panel_stride) {
  return column / kPanel * panel_stride + column % kPanel * (std::is_same_v<T, BF16> ? 2 : 1);
}

template <class T, int kRows>
void multiply_tile(const Linear& op, const Tile<T>& tile) {
  constexpr int kVectors = float_strip_vectors(kRows), kPanels = ceil_div(kVectors * LANES, kPanel);
  Floats sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  const float* x = tile.x;
  const T* weights = tile.weights;
  const char* prefetch = tile.prefetch;
  const Cache cache = tile.cache;
  const int64_t x_stride = tile.x_stride, panel_size = op.weights.inputs * kPanel;
  const int64_t panel_stride = panel_size * tile.strip.spacing;
  for (const T* end = weights + panel_size; weights != end; weights += 2 * kPanel) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      UNROLL for (size_t line = 0; line < 2 * kPanel * sizeof(T); line += 64) {
        fetch_ahead(prefetch + panel * panel_stride * sizeof(T) + line, cache);
      }
    }
    prefetch += tile.prefetch_step;
    UNROLL for (int which = 0; which < (kMultipliesPairs<T> ? 1 : 2); ++which, ++x) {
      Floats w[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const T* pair = weights + weight_offset<T>(v * LANES, panel_stride);
        w[v] = kMultipliesPairs<T> ? read<Floats>(pair) : load_weights(pair, which);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kMultipliesPairs<T>) {
            sums[r][v] = DOT_BF16_PAIRS(sums[r][v], read<uint32_t>(x + r * x_stride) + Words{}, w[v]);
          } else {
            accumulate(sums[r][v], splat(x[r * x_stride]), w[v]);
          }
        }
      }
      // Keeps the compiler from holding weights across the pair, which would spill the sums.
      asm volatile("" : "+r"(weights));
    }
  }
  float results[kRows][kVectors * LANES];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(results[r] + v * LANES, sums[r][v]);
  }
  for (int r = 0; r < kRows; ++r) finish_row<T>(op, results[r], tile.row + r, tile.strip);
}

// Rows of activations in the form that tiles read.
template <class T>
struct FloatRows {
  static constexpr int strip_width(int rows) { return float_strip_vectors(rows) * LANES; }

  float* data;
  int64_t inputs, stride;

  // An odd number of cache lines a row keeps a tile's rows in different cache sets.
  FloatRows(std::vector<float>& buffer, int64_t rows, int64_t inputs)
      : data(scratch(buffer, rows * (round_up(inputs, 32) + 16))), inputs(inputs), stride(round_up(inputs, 32) + 16) {}

  void set(int64_t row, const T* from, int64_t /*expert*/) const {
    if constexpr (kMultipliesPairs<T>) {
      data[row * stride + inputs / 2] = 0;
      std::memcpy(data + row * stride, from, inputs * sizeof(T));
    } else {
      to_floats(data + row * stride, from, inputs);
    }
  }
};

// Multiplies rows [first, first + rows) by a strip of an expert's matrix.
template <class T>
INLINE void multiply_strip(const Linear& op, const FloatRows<T>& x, int64_t first, int rows, const Strip& strip,
                           int64_t expert) {
  static constexpr void (*kByHeight[])(const Linear&, const Tile<T>&) = {
      multiply_tile<T, 1>, multiply_tile<T, 2>, multiply_tile<T, 3>,
      multiply_tile<T, 4>, multiply_tile<T, 5>, multiply_tile<T, kTileRows>};
  // Tiles are of nearly equal height, so if there are several, all have 3 rows or more.
  const int tiles = ceil_div(rows, kTileRows);
  const int64_t panel_size = op.weights.inputs * kPanel, pair_bytes = 2 * kPanel * sizeof(T);
  const T* packed = static_cast<const T*>(op.weights.values) + expert * panels_of(op.outputs) * panel_size;
  const T* weights = packed + weight_offset<T>(strip.first_column, panel_size);
  const T* next = weights + panel_size;
  for (int t = 0; t < tiles; ++t) {
    const int top = rows * t / tiles, bottom = rows * (t + 1) / tiles;
    // One tile fetches just ahead of itself; several each fetch a share of the next strip.
    const char* prefetch = tiles == 1 ? reinterpret_cast<const char*>(weights) + bytes_just_ahead(strip.width)
                                      : reinterpret_cast<const char*>(next + panel_size * t / tiles);
    const Cache cache = tiles == 1 ? cache_for_just_ahead() : Cache::kSecond;
    kByHeight[bottom - top - 1](op, {x.data + (first + top) * x.stride, x.stride, weights, prefetch,
                                     ceil_div(pair_bytes, tiles), cache, first + top, strip});
  }
}
