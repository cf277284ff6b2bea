// Tiles of a matmul with quantised weights. Activations are rounded to 8 bits a span at a time, so that
//
//   x . w = the sum over spans of x's scale * w's scale * (x's codes . w's codes - w's zero * the sum of x's codes)
//
// The bracket is a sum of integers, exact on every instruction set. A row is rounded by itself, and spans are added
// in order, so a result depends on neither the batch nor the threads.
//
// Twice an FP4 value is an integer from -12 to 12, so a table turns FP4 into codes whose zero is 12.

enum class Codes { kInt8, kInt4, kNvfp4, kMxfp4 };
constexpr int bits_of(Codes codes) { return codes == Codes::kInt8 ? 8 : 4; }
constexpr bool is_fp4(Codes codes) { return codes == Codes::kNvfp4 || codes == Codes::kMxfp4; }
constexpr float kFp4Zero = 12;

constexpr int kLongestSpan = 64;
constexpr int kLineBytes = 4 * kPanel;  // four bytes of codes for each output of a panel

// A strip's width in vectors. Each needs two sums a row, of integers and of floats, and 32 registers hold them all.
constexpr int integer_strip_vectors(int rows) { return rows == 1 ? kWidestStrip / LANES : rows == 2 ? 4 : 2; }

// The header of a span of rounded activations, whose codes follow it.
struct SpanHeader {
  float scale, sum_of_codes;
};

// A lane holds four unsigned codes of one output's weights, and four signed ones of the activations.
// `Dots<kBits>::add` adds up their products, and `total` gives each lane's sum.
#if defined(DOT_BYTES)
template <int kBits>
struct Dots {
  static INLINE void add(Ints& sum, Words weights, Words x) { DOT_BYTES(sum, weights, x); }
  static INLINE Ints total(Ints sum) { return sum; }
};
#elif defined(INTRINSIC)
// vpmaddubsw adds the products in pairs, and saturates at 16 bits. `round_span` keeps the sum of a pair of activations
// within 128, so a pair of 8-bit products fits (255 * 128), and so does a whole span of 4-bit ones (16 * 15 * 128)
// or of FP4's (8 * 24 * 128).
template <int kBits>
struct Dots {
  static INLINE Ints add_halves(Register x) { return (Ints)INTRINSIC(madd_epi16)(x, INTRINSIC(set1_epi16)(1)); }
  static INLINE void add(Ints& sum, Words weights, Words x) {
    const Register pairs = INTRINSIC(maddubs_epi16)((Register)weights, (Register)x);
    if constexpr (kBits == 4) asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
    else asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_halves(pairs)));
  }
  static INLINE Ints total(Ints sum) { return kBits == 4 ? add_halves((Register)sum) : sum; }
};
#else
template <int kBits>
struct Dots {
  static INLINE void add(Ints& sum, Words weights, Words x) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
    const Shorts even = (Shorts)(weights & 0x00ff00ff) * ((Shorts)((UnsignedShorts)x << 8) >> 8);
    const Shorts odd = (Shorts)((UnsignedShorts)weights >> 8) * ((Shorts)x >> 8);
    const Words pairs = (Words)(even + odd);  // The sums fit 16 bits: see `round_span`.
    sum += ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
  }
  static INLINE Ints total(Ints sum) { return sum; }
};
#endif

// Rounds a span of activations to int8. Neither a code nor the sum of an even and the next odd one exceeds 127 before
// rounding, or 128 after. Where one value stands out, which is where precision matters, the second limit costs next to
// nothing.
INLINE void round_span(int8_t* to, const float* x, int span) {
  Floats largest = {}, sum = {};
  for (int i = 0; i < span; i += LANES) {
    const Floats own = load(x + i), pair = own + __builtin_shuffle(own, lane_index() ^ 1);
    largest = larger(largest, larger(abs(own), abs(pair)));
  }
  largest = largest_in_every_lane(largest);
  const Floats factor = codes_per_unit(largest);
  for (int i = 0; i < span; i += LANES) {
    const Floats codes = to_float(to_int(load(x + i) * factor));
    store(to + sizeof(SpanHeader) + i, codes);
    sum += codes;
  }
  const SpanHeader header = {largest[0] / 127, sum_lanes(sum)};
  std::memcpy(to, &header, sizeof header);
}

// Rows of activations in the form that tiles read: span after span, in the order of the weights' inputs.
template <class T>
struct IntegerRows {
  static constexpr int strip_width(int rows) { return integer_strip_vectors(rows) * LANES; }

  const Weights& weights;
  int64_t inputs, span, stride;
  int8_t* data;

  IntegerRows(std::vector<float>& buffer, int64_t rows, int64_t inputs, const Weights& weights)
      : weights(weights),
        inputs(inputs),
        span(std::min<int64_t>(weights.group, kLongestSpan)),
        stride(weights.inputs / span * (sizeof(SpanHeader) + span)),
        data(reinterpret_cast<int8_t*>(scratch(buffer, rows * stride / sizeof(float)))) {}

  void set(int64_t row, const T* from, int64_t expert) const {
    const int32_t* order = weights.order ? weights.order + expert * weights.inputs : nullptr;
    int8_t* to = data + row * stride;
    for (int64_t first = 0; first < weights.inputs; first += span, to += sizeof(SpanHeader) + span) {
      float x[kLongestSpan];
      if (order) {
        T gathered[kLongestSpan];
        for (int i = 0; i < span; ++i) gathered[i] = order[first + i] < 0 ? T{} : from[order[first + i]];
        for (int i = 0; i < span; i += LANES) store(x + i, load(gathered + i));
      } else {
        for (int64_t i = 0, left = inputs - first; i < span; i += LANES) {
          store(x + i, i < left ? load(from + first + i, left - i) : Floats{});
        }
      }
      round_span(to, x, span);
    }
  }
};

// Looks each byte's FP4 code up in the table.
INLINE Words fp4_as_integers(Words nibbles) {
  constexpr uint32_t kTable[] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
  Words table;
  UNROLL for (int lane = 0; lane < LANES; ++lane) table[lane] = kTable[lane % 4];
#ifdef INTRINSIC
  return (Words)INTRINSIC(shuffle_epi8)((Register)table, (Register)nibbles);
#else
  typedef uint8_t AllBytes __attribute__((vector_size(4 * LANES)));
  return (Words)__builtin_shuffle((AllBytes)table, (AllBytes)nibbles);
#endif
}

// A vector of a group's scales. NVFP4's are read as float16, which leaves them 256 times too small.
template <Codes kCodes>
INLINE Floats load_scales(const uint8_t* scales, int64_t at) {
  typedef uint8_t UnsignedBytes __attribute__((vector_size(LANES)));
  if constexpr (kCodes == Codes::kNvfp4) {
    return from_f16(__builtin_convertvector(read<UnsignedBytes>(scales + at), Halves) << 7);
  } else if constexpr (kCodes == Codes::kMxfp4) {
    return (Floats)(((Words)widen(read<Bytes>(scales + at)) & 0xff) << 23);
  } else {
    return load(reinterpret_cast<const F16*>(scales) + at);
  }
}

struct IntegerTile {
  const int8_t* x;  // the tile's first row
  int64_t x_stride, span;
  const uint8_t *codes, *scales, *zeros;  // These and `factors` point into the strip's first panel.
  const float* factors;
  int64_t panel_bytes, spacing, groups, spans_a_group;
  const uint8_t* prefetch;  // advances by prefetch_step for each line of a panel
  int64_t prefetch_step;
  Cache cache;
};

// Computes each row's dot products over one span, and advances `x`, `codes` and `prefetch` past it.
template <Codes kCodes, int kRows, int kVectors>
INLINE void dot_span(Ints (&dots)[kRows][kVectors], const IntegerTile& tile, const int8_t*& x, const uint8_t*& codes,
                     const uint8_t*& prefetch) {
  constexpr int kBits = bits_of(kCodes), kPanels = ceil_div(kVectors * LANES, kPanel), kQuadsALine = 8 / kBits;
  const int64_t x_stride = tile.x_stride, panel_stride = tile.panel_bytes * tile.spacing;
  const Cache cache = kRows == 1 ? tile.cache : Cache::kSecond;  // A constant spares taller tiles a branch.
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = Ints{};
  }
  const int64_t span = kCodes == Codes::kNvfp4 ? 16 : kCodes == Codes::kMxfp4 ? 32 : tile.span;
  for (const int8_t* end = x + span; x != end; codes += kLineBytes, prefetch += tile.prefetch_step) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) fetch_ahead(prefetch + panel * panel_stride, cache);
    UNROLL for (int quad = 0; quad < kQuadsALine; ++quad, x += 4) {
      auto weights_of = [&](int v) __attribute__((always_inline)) {
        const Words bytes = read<Words>(codes + v * LANES / kPanel * panel_stride + v * LANES % kPanel * 4);
        const Words nibbles = bytes >> 4 * quad & 0x0f0f0f0f;
        return kBits == 8 ? bytes : is_fp4(kCodes) ? fp4_as_integers(nibbles) : nibbles;
      };
      if constexpr (kRows == 1) {  // One row's strip is too wide for the registers to hold.
        const Words quad_of_x = read<uint32_t>(x) + Words{};
        UNROLL for (int v = 0; v < kVectors; ++v) Dots<kBits>::add(dots[0][v], weights_of(v), quad_of_x);
      } else {
        Words w[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) w[v] = weights_of(v);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Words quad_of_x = read<uint32_t>(x + r * x_stride) + Words{};
          UNROLL for (int v = 0; v < kVectors; ++v) Dots<kBits>::add(dots[r][v], w[v], quad_of_x);
        }
      }
      // Keeps the compiler from holding weights across the line, which would spill the sums.
      asm volatile("" : "+r"(codes));
    }
  }
}

// Multiplies kRows rows by a strip of codes, into `sums`, [kRows][kWidestStrip].
template <Codes kCodes, int kRows>
void multiply_integer_tile(const IntegerTile& shared, float* sums) {
  constexpr int kBits = bits_of(kCodes), kScaleBytes = is_fp4(kCodes) ? 1 : sizeof(F16);
  constexpr int kVectors = integer_strip_vectors(kRows), kPanels = ceil_div(kVectors * LANES, kPanel);
  constexpr float kZeroUnit = (1 << kBits) / 256.f;
  const IntegerTile tile = shared;  // No store can change a local copy, so it stays in registers.
  const int64_t scales_a_panel = tile.groups * kPanel, scale_stride = scales_a_panel * tile.spacing;
  const int8_t* x = tile.x;
  const uint8_t *codes = tile.codes, *prefetch = tile.prefetch;
  Floats totals[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] = Floats{};
  }
  for (int64_t group = 0; group < tile.groups; ++group) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {  // prefetches the next strip's scales and zeros
      const int64_t at = panel * scale_stride + scales_a_panel + group * kPanel;
      __builtin_prefetch(tile.scales + at * kScaleBytes, 0, 3);
      if constexpr (!is_fp4(kCodes)) __builtin_prefetch(tile.zeros + at, 0, 3);
    }
    for (int64_t span = 0; span < tile.spans_a_group; ++span) {
      const int8_t* headers = x;
      x += sizeof(SpanHeader);
      Ints dots[kRows][kVectors];
      dot_span<kCodes>(dots, tile, x, codes, prefetch);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = v * LANES / kPanel * scale_stride + group * kPanel + v * LANES % kPanel;
        const Floats scale = load_scales<kCodes>(tile.scales, at);
        const Floats zero = is_fp4(kCodes) ? splat(-kFp4Zero) : load(tile.zeros + at) * -kZeroUnit;
        UNROLL for (int r = 0; r < kRows; ++r) {
          const SpanHeader header = read<SpanHeader>(headers + r * tile.x_stride);
          const Floats dot = fma(zero, splat(header.sum_of_codes), to_float(Dots<kBits>::total(dots[r][v])));
          totals[r][v] = fma(dot, scale * header.scale, totals[r][v]);
        }
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    constexpr float kUnit = kCodes == Codes::kNvfp4 ? 256 / 2.f : 1 / 2.f;  // what an FP4 code times its scale is worth
    const int64_t at = v * LANES / kPanel * tile.spacing * kPanel + v * LANES % kPanel;
    const Floats factors = is_fp4(kCodes) ? load(tile.factors + at) * kUnit : splat(1);
    UNROLL for (int r = 0; r < kRows; ++r) store(sums + r * kWidestStrip + v * LANES, totals[r][v] * factors);
  }
}

template <Codes kCodes>
constexpr void (*kIntegerTiles[])(const IntegerTile&, float*) = {
    multiply_integer_tile<kCodes, 1>, multiply_integer_tile<kCodes, 2>, multiply_integer_tile<kCodes, 3>,
    multiply_integer_tile<kCodes, 4>, multiply_integer_tile<kCodes, 5>, multiply_integer_tile<kCodes, kTileRows>};

INLINE auto integer_tiles_for(const Weights& weights) {
  if (weights.factors) return weights.group == 16 ? kIntegerTiles<Codes::kNvfp4> : kIntegerTiles<Codes::kMxfp4>;
  return weights.bits == 4 ? kIntegerTiles<Codes::kInt4> : kIntegerTiles<Codes::kInt8>;
}

// Multiplies rows [first, first + rows) by a strip of an expert's codes.
template <class T>
INLINE void multiply_strip(const Linear& op, const IntegerRows<T>& x, int64_t first, int rows, const Strip& strip,
                           int64_t expert) {
  const Weights& weights = op.weights;
  const int tiles = ceil_div(rows, kTileRows);
  const int64_t panel = expert * panels_of(op.outputs) + strip.first_column / kPanel, within = strip.first_column % kPanel;
  const int64_t panel_bytes = weights.inputs * kPanel * weights.bits / 8, groups = weights.inputs / weights.group;
  const int64_t first_scale = panel * groups * kPanel + within;
  const uint8_t* codes = static_cast<const uint8_t*>(weights.values) + panel * panel_bytes + within * 4;
  const uint8_t* scales = static_cast<const uint8_t*>(weights.scales) + first_scale * (weights.factors ? 1 : sizeof(F16));
  const uint8_t* zeros = weights.zeros ? weights.zeros + first_scale : nullptr;
  const float* factors = weights.factors ? weights.factors + panel * kPanel + within : nullptr;
  const uint8_t* next = codes + panel_bytes;
  const auto by_height = integer_tiles_for(weights);
  const Cache cache = rows == 1 ? cache_for_just_ahead() : Cache::kSecond;
  for (int t = 0; t < tiles; ++t) {
    const int top = rows * t / tiles, height = rows * (t + 1) / tiles - top;
    alignas(64) float sums[kTileRows * kWidestStrip];
    // When prefetching into L2, each tile fetches a share of the next strip.
    const uint8_t* prefetch =
        cache == Cache::kSecond ? next + panel_bytes * t / tiles : codes + bytes_just_ahead(strip.width);
    by_height[height - 1]({x.data + (first + top) * x.stride, x.stride, x.span, codes, scales, zeros, factors, panel_bytes,
                           strip.spacing, groups, weights.group / x.span, prefetch, ceil_div(kLineBytes, tiles), cache},
                          sums);
    for (int r = 0; r < height; ++r) finish_row<T>(op, sums + r * kWidestStrip, first + top + r, strip);
  }
}
