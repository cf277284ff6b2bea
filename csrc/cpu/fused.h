// The per-token operations between the matmuls. Arithmetic is float32, rounded once.

constexpr int64_t kWorthThreads = 1 << 14;  // the fewest elements that are worth a parallel region

template <class T>
INLINE float inverse_rms(const T* x, int64_t width, float eps) {
  Floats squares = {};
  for (int64_t i = 0; i < width; i += LANES) {
    Floats value = load(x + i, width - i);
    squares = fma(value, value, squares);
  }
  return 1.f / std::sqrt(sum_lanes(squares) / width + eps);
}

template <class T>
void rms_norm(const RmsNorm& op) {
  const int64_t width = op.width;
#pragma omp parallel for if (op.rows * op.groups * width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    for (int64_t first = 0; first < op.groups * width; first += width) {
      const T* x = static_cast<const T*>(op.x) + row * op.row_stride + first;
      T* out = static_cast<T*>(op.out) + row * op.row_stride + first;
      const float scale = op.gains ? inverse_rms(x, width, op.eps) : 1.f;
      for (int64_t i = 0; i < width; i += LANES) {
        Floats y = load(x + i, width - i);
        if (op.gains) y = y * scale * load(op.gains + first + i, width - i);
        store(out + i, op.add ? y + load(out + i, width - i) : y, width - i);
      }
    }
  }
}

INLINE Floats activate(Floats x, Gate gate) {
  switch (gate) {
    case Gate::kSilu: return x / (1.f + exp(-x));
    case Gate::kGelu: return x / (1.f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Gate::kRelu: return max(Floats{}, x);  // `max` and `min` keep a NaN in their second operand.
    case Gate::kSigmoid: return sigmoid(x);
    default: return x;
  }
}

template <class T>
void gated(const Gated& op) {
#pragma omp parallel for if (op.rows * op.width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* x = static_cast<const T*>(op.x) + row * op.x_stride;
    const T* gates = static_cast<const T*>(op.gates) + row * op.gate_stride;
    T* out = static_cast<T*>(op.out) + row * op.width;
    const Floats first_gate = splat(load(gates, 1)[0]);
    for (int64_t i = 0; i < op.width; i += LANES) {
      const int64_t left = op.width - i;
      const Floats gate = op.gate_width == 1 ? first_gate : load(gates + i, left);
      store(out + i, activate(gate, op.gate) * load(x + i, left), left);
    }
  }
}

// Normalises one head of q, k or v, which is `part` 0, 1 or 2. Rotates element i of q and k with i + half, and
// multiplies by `factor`.
template <class T>
INLINE void rotate_head(const RopeStore& op, T* head, int part, const float* cos_sin, float factor) {
  const int64_t dim = op.kv.head_dim, half = part == 2 ? 0 : op.half;
  const float* gains = part < op.norms ? op.gains + part * dim : nullptr;
  const float scale = gains ? inverse_rms(head, dim, op.eps) : 1.f;
  auto normalised = [&](int64_t i, int64_t left) {
    return gains ? load(head + i, left) * scale * load(gains + i, left) : load(head + i, left);
  };
  for (int64_t i = 0; i < half; i += LANES) {
    const int64_t left = half - i;
    const Floats a = normalised(i, left), b = normalised(half + i, left);
    const Floats cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    store(head + i, fma(a, cos, -(b * sin)) * factor, left);
    store(head + half + i, fma(b, cos, a * sin) * factor, left);
  }
  for (int64_t i = 2 * half; i < dim; i += LANES) store(head + i, normalised(i, dim - i) * factor, dim - i);
}

// Moves what is not finite from a value to its key: see Kernels.rope_store in runtime/kernels/interface.py.
template <class T>
INLINE void contain(T* key, T* value, int64_t dim) {
  for (int64_t i = 0; i < dim; i += LANES) {
    const Floats v = load(value + i, dim - i);
    const Ints finite = v - v == 0;
    store(key + i, finite ? load(key + i, dim - i) : splat(NAN), dim - i);
    store(value + i, finite ? v : Floats{}, dim - i);
  }
}

template <class T>
INLINE void quantise_head(int8_t* to, const T* head, int64_t dim) {
  for (int64_t first = 0; first < dim; first += kKvGroup) {
    const int64_t end = std::min(first + kKvGroup, dim);
    Floats largest = {};
    for (int64_t i = first; i < end; i += LANES) largest = larger(largest, abs(load(head + i, end - i)));
    largest = largest_in_every_lane(largest);
    const Floats factor = codes_per_unit(largest);
    for (int64_t i = first; i < end; i += LANES) store(to + i, load(head + i, end - i) * factor, end - i);
    const float scale = largest[0] / 127;
    std::memcpy(to + dim + first / kKvGroup * sizeof scale, &scale, sizeof scale);
  }
}

template <class T>
INLINE void store_head(const PagedKv& kv, int64_t offset, const T* head) {
  if (kv.is_int8()) quantise_head(static_cast<int8_t*>(kv.data) + offset, head, kv.head_dim);
  else std::memcpy(static_cast<T*>(kv.data) + offset, head, kv.head_dim * sizeof(T));
}

template <class T>
void rope_store(const RopeStore& op) {
  const PagedKv& kv = op.kv;
  const int64_t dim = kv.head_dim, new_heads = op.shares_kv ? 0 : kv.kv_heads;
  const int64_t width = (op.heads + 2 * new_heads) * dim;
#pragma omp parallel for if (op.batch.tokens * width > kWorthThreads)
  for (int64_t token = 0; token < op.batch.tokens; ++token) {
    const int64_t slot = op.batch.slots[token], position = op.batch.positions[token];
    if (slot < 0) continue;  // padding
    T* row = static_cast<T*>(op.qkv) + token * width;
    const float* cos_sin = op.rotations + position * 2 * op.half;
    const float factor = op.query_scales ? op.query_scales[position] : 1.f;
    for (int64_t head = 0; head < op.heads; ++head) rotate_head(op, row + head * dim, 0, cos_sin, factor);
    for (int64_t head = 0; head < new_heads; ++head) {
      const int64_t key = kv.key_offset(slot / kv.block_size, head, slot % kv.block_size);
      T *new_key = row + (op.heads + head) * dim, *new_value = new_key + kv.kv_heads * dim;
      rotate_head(op, new_key, 1, cos_sin, 1.f);
      if (op.norms > 2) rotate_head(op, new_value, 2, cos_sin, 1.f);
      contain(new_key, new_value, dim);
      store_head(kv, key, new_key);
      store_head(kv, key + kv.key_to_value(), new_value);
    }
  }
}
