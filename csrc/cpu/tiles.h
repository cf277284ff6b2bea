// How a matmul is cut up. A panel is the packed weights of kPanel outputs, and a strip is up to four panels. A tile of
// a few rows stays in registers while a strip streams past once, so verifying a few tokens costs about as much as
// decoding one.

constexpr int kTileRows = LANES == 16 ? 6 : 5;
constexpr int kBlockRows = 16 * kTileRows;  // rows that share one pass over the weights
constexpr int kPrefetchBytes = 4096;        // the prefetch distance, shared among a strip's panels
constexpr int kWidestStrip = 4 * kPanel;

constexpr int64_t bytes_just_ahead(int strip_width) { return kPrefetchBytes / ceil_div(strip_width, kPanel); }

enum class Cache { kFirst, kSecond };

// Chooses the cache for weights that are prefetched just ahead of their use. They fit L1, which is faster on AMD's Zen
// 5. On other makers' cores L1's few miss buffers can limit the rate, so they go to L2, as whole strips do.
INLINE Cache cache_for_just_ahead() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return Cache::kFirst;
#endif
  return Cache::kSecond;
}

INLINE void fetch_ahead(const void* weights, Cache into) {
  if (into == Cache::kFirst) __builtin_prefetch(weights, 0, 3);
  else __builtin_prefetch(weights, 0, 2);
}

// Each expert's matrix is padded to whole strips.
constexpr int64_t panels_of(int64_t outputs) { return round_up(outputs, kWidestStrip) / kPanel; }

// A strip's panels are spread evenly over the matrix, so each is followed in memory by a panel of the next strip. A
// thread that takes strips in order then reads a few unbroken streams, which memory serves fastest.
struct Strip {
  int64_t width, panels;
  int64_t first_column;
  int64_t spacing;  // the distance from one of its panels to the next, in panels

  // Strips are numbered by the outputs that earlier ones have `covered`.
  Strip(int64_t outputs, int64_t width, int64_t covered)
      : width(width),
        panels(ceil_div(width, kPanel)),
        first_column(covered / panels),
        spacing(ceil_div(outputs, width)) {}
};

// Writes the `sums` of one row and one panel, [width], with the bias, the scale and the residual.
template <class T>
INLINE void finish_panel(const Linear& op, const float* sums, int64_t row, int64_t column, int64_t width) {
  width = std::min(width, op.outputs - column);
  for (int64_t i = 0; i < width; i += LANES) {
    Floats y = load(sums + i);
    if (op.bias) y += load(static_cast<const T*>(op.bias) + column + i, width - i);
    y *= op.scale;
    const int64_t at = row * op.outputs + column + i;
    if (op.add) y += load(static_cast<const T*>(op.out) + at, width - i);
    if (op.float_out) store(static_cast<float*>(op.out) + at, y, width - i);
    else store(static_cast<T*>(op.out) + at, y, width - i);
  }
}

// Writes one row of a tile's `sums`, [strip.width].
template <class T>
INLINE void finish_row(const Linear& op, const float* sums, int64_t row, const Strip& strip) {
  for (int64_t panel = 0; panel < strip.panels; ++panel) {
    const int64_t column = strip.first_column + panel * strip.spacing * kPanel;
    finish_panel<T>(op, sums + panel * kPanel, row, column, strip.width / strip.panels);
  }
}
