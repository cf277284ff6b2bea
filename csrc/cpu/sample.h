// Gumbel-max sampling with top-k, top-p and min-p, without sorting the vocabulary.
// runtime/kernels/reference.py defines the noise and the filters.

INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

INLINE Floats gumbel(Ints tokens, const SampleSettings& settings) {
  Words bits = mix(mix((Words)tokens ^ settings.key_low) + settings.key_high);
  Floats v = (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1.fffffep-32f;
  Floats series = v * (1.f + v * (0.5f + v * (1.f / 3 + v * 0.25f)));
  return -log(v < 1.f / 64 ? series : -log(1.f - v));
}

INLINE Floats load_logits(const float* logits, int64_t at, int64_t vocab) {
  return lane_index() < int32_t(vocab - at) ? load(logits + at, vocab - at) : splat(-INFINITY);
}

// The first index of the largest value(i), where value gives LANES values from i on.
template <class Value>
INLINE int32_t argmax(int64_t count, Value value) {
  Floats best = splat(-INFINITY);
  Ints where = {};
  for (int32_t i = 0; i < count; i += LANES) {
    const Floats x = value(i);
    where = x > best ? lane_index() + i : where;
    best = max(x, best);
  }
  int lane = 0;
  for (int other = 1; other < LANES; ++other) {
    if (best[other] > best[lane] || (best[other] == best[lane] && where[other] < where[lane])) lane = other;
  }
  return where[lane];
}

inline int32_t sample_row(const float* logits, int64_t vocab, const SampleSettings& settings) {
  const int32_t likeliest = argmax(vocab, [&](int64_t i) {
    const Floats x = load_logits(logits, i, vocab);
    return x == x ? x : splat(INFINITY);
  });
  if (!std::isfinite(logits[likeliest])) return kNoToken;
  if (settings.temperature == 0) return likeliest;

  static thread_local std::vector<float> buffer;
  const int64_t padded = round_up(vocab, LANES);
  float *scaled = scratch(buffer, 3 * padded), *noisy = scaled + padded, *weights = noisy + padded;
  for (int32_t i = 0; i < vocab; i += LANES) {
    store(scaled + i, (load_logits(logits, i, vocab) - logits[likeliest]) / settings.temperature);
  }
  float floor = settings.min_p > 0 ? std::log(settings.min_p) : -INFINITY;
  if (settings.top_k > 0 && settings.top_k < vocab) {
    std::partial_sort_copy(scaled, scaled + vocab, noisy, noisy + settings.top_k, std::greater<>());
    floor = std::max(floor, noisy[settings.top_k - 1]);
  }
  Floats total = {};
  for (int32_t i = 0; i < vocab; i += LANES) {
    const Floats x = load(scaled + i), weight = x >= floor ? exp(x) : Floats{};
    const bool any_kept = max_lanes(x) >= floor;
    store(noisy + i, any_kept ? (x >= floor ? x + gumbel(lane_index() + i, settings) : splat(-INFINITY))
                              : splat(-INFINITY));
    store(weights + i, weight);
    total += weight;
  }

  // If the winner is outside the nucleus, so is every token no likelier: draw again above it.
  const float nucleus = settings.top_p * sum_lanes(total);
  for (float above = -INFINITY;;) {
    const int32_t winner = argmax(vocab, [&](int64_t i) {
      return load(scaled + i) > above ? load(noisy + i) : splat(-INFINITY);
    });
    if (settings.top_p >= 1) return winner;
    above = scaled[winner];
    Floats likelier = {};
    for (int32_t i = 0; i < vocab; i += LANES) likelier += load(scaled + i) > above ? load(weights + i) : Floats{};
    if (above == 0 || sum_lanes(likelier) < nucleus) return winner;
  }
}

inline void sample(const Sample& op) {
#pragma omp parallel for schedule(dynamic) if (op.rows > 1)
  for (int64_t row = 0; row < op.rows; ++row) {
    op.out[row] = sample_row(op.logits + row * op.vocab, op.vocab, op.settings[row]);
  }
}
