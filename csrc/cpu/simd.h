// Vectors of LANES floats, their loads and stores in each element type, and their maths.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef long long Register __attribute__((vector_size(4 * LANES)));
typedef long long HalfRegister __attribute__((vector_size(2 * LANES)));

struct BF16 { uint16_t bits; };
struct F16 { uint16_t bits; };

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// Grows `buffer` as needed and returns `count` floats of it, aligned to a cache line.
inline float* scratch(std::vector<float>& buffer, int64_t count) {
  if (int64_t(buffer.size()) < count + 16) buffer.resize(count + 16);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(buffer.data()), 64));
}

template <class V>
INLINE V read(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Ints lane_index() {
  static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kIndex);
}

#ifdef INTRINSIC
INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Words widen(Halves h) { return (Words)INTRINSIC(cvtepu16_epi32)((HalfRegister)h); }
INLINE Floats from_f16(Halves h) { return INTRINSIC(cvtph_ps)((HalfRegister)h); }
INLINE Halves to_f16(Floats x) { return (Halves)INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints widen(Bytes bytes) {
  __m128i low = {};
  std::memcpy(&low, &bytes, LANES);
  return (Ints)INTRINSIC(cvtepi8_epi32)(low);
}
#else
INLINE Ints widen(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Words widen(Halves h) { return __builtin_convertvector(h, Words); }
INLINE Floats from_f16(Halves h) {
  Words bits = widen(h), magnitude = (bits & 0x7fff) << 13;
  Words finite = (Words)((Floats)magnitude * 0x1p112f);  // rebias the exponent
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits >> 15 << 31));
}
INLINE Halves to_f16(Floats x) {
  Words magnitude = (Words)x & 0x7fffffff;
  Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;  // the addition rounds
  Words bits = magnitude < 0x38800000 ? subnormal : normal;
  bits = magnitude >= 0x47800000 ? 0x7c00 + Words{} : bits;
  bits = magnitude > 0x7f800000 ? 0x7e00 + Words{} : bits;
  return __builtin_convertvector(bits | ((Words)x >> 31 << 15), Halves);
}
#endif

// sum += a * b in sum's own register. Given the choice, GCC moves sums about and spills them.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#ifdef INTRINSIC
  Floats held = sum;  // An array whose element is an operand of asm would stay in memory.
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
#else
  sum += a * b;
#endif
}

INLINE Halves to_bf16(Floats x) {
  Words nearest_even = ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : 0x7fc0 + Words{}, Halves);
}

INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }

// Rounds to the nearest integer, and from a tie to the even one, for magnitudes below 2^22.
INLINE Ints to_int(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4b400000; }

INLINE Floats load(const int8_t* from) { return to_float(widen(read<Bytes>(from))); }
INLINE Floats load(const uint8_t* from) { return to_float(widen(read<Bytes>(from)) & 0xff); }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BF16* from) { return (Floats)(widen(read<Halves>(from)) << 16); }
INLINE Floats load(const F16* from) { return from_f16(read<Halves>(from)); }

INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(int8_t* to, Floats x) {
  const Bytes bytes = __builtin_convertvector(to_int(x), Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}
template <class T>
INLINE void store(T* to, Floats x) {
  Halves bits = std::is_same_v<T, BF16> ? to_bf16(x) : to_f16(x);
  std::memcpy(to, &bits, sizeof bits);
}

// Loads and stores at a row's end, where only `left` elements remain. Missing lanes load as zero.
template <class T>
INLINE Floats load(const T* from, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) return load(from);
  T padded[LANES] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, Floats x, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) return store(to, x);
  T padded[LANES];
  store(padded, x);
  std::memcpy(to, padded, left * sizeof(T));
}

// Converts a row to floats, and fills `to` up to a whole number of vectors.
template <class T>
INLINE void to_floats(float* to, const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i));
}

INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// The larger of two magnitudes, where a NaN is the largest of all.
INLINE Floats larger(Floats a, Floats b) { return (Floats)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); }

INLINE float sum_lanes(Floats x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x += __builtin_shuffle(x, lane_index() ^ step);
  return x[0];
}

INLINE float max_lanes(Floats x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) {
    x = max(x, __builtin_shuffle(x, lane_index() ^ step));
  }
  return x[0];
}

INLINE Floats largest_in_every_lane(Floats x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x = larger(x, __builtin_shuffle(x, lane_index() ^ step));
  return x;
}

// The factor that turns a value into its 8-bit code, in a group whose `largest` magnitude becomes 127.
INLINE Floats codes_per_unit(Floats largest) { return largest > 1e-30f ? 127.f / largest : Floats{}; }

// Transposes a square of LANES vectors. Each step swaps the off-diagonal blocks of one size.
template <int kStep = 1>
INLINE void transpose(Floats* x) {
  if constexpr (kStep < LANES) {
    const Ints lane = lane_index(), from_second = ((lane & kStep) != 0) & (LANES - kStep);
    UNROLL for (int i = 0; i < LANES; ++i) {
      if (i & kStep) continue;
      const Floats first = x[i], second = x[i + kStep];
      x[i] = __builtin_shuffle(first, second, lane + from_second);
      x[i + kStep] = __builtin_shuffle(first, second, lane + from_second + kStep);
    }
    transpose<2 * kStep>(x);
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Relative error under 3e-7; zero below -87.
INLINE Floats exp(Floats x) {
  Floats clamped = x > 88.f ? splat(88.f) : x;
  Floats shifted = fma(clamped, splat(1.44269504f), splat(0x1.8p23f));  // n is in the low bits
  Floats n = shifted - 0x1.8p23f;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, r, splat(term));
  return x < -87.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// ln(2^n m) = n ln(2) + 2 atanh((m - 1) / (m + 1)), for positive normal x.
INLINE Floats log(Floats x) {
  Ints n = ((Ints)x - 0x3f3504f3) >> 23;  // leaves m in [sqrt(1/2), sqrt(2))
  Floats m = (Floats)((Words)x - ((Words)n << 23));
  Floats s = (m - 1.f) / (m + 1.f), series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, s * s, splat(term));
  return fma(to_float(n), splat(0.693147181f), s * series);
}
