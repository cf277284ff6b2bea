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
#pragma omp parallel for if (op.rows * width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* x = static_cast<const T*>(op.x) + row * op.row_stride;
    T* out = static_cast<T*>(op.out) + row * op.row_stride;
    const float scale = op.gains ? inverse_rms(x, width, op.eps) : 1.f;
    for (int64_t i = 0; i < width; i += LANES) {
      Floats y = load(x + i, width - i);
      if (op.gains) y = y * scale * load(op.gains + i, width - i);
      store(out + i, op.add ? y + load(out + i, width - i) : y, width - i);
    }
  }
}

// Both activations are x * sigmoid(f(x)).
template <class T>
INLINE void gate_row(T* out, const T* gate_up, int64_t width, Gate gate) {
  for (int64_t i = 0; i < width; i += LANES) {
    const Floats x = load(gate_up + i, width - i), up = load(gate_up + width + i, width - i);
    const Floats f = gate == Gate::kGelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    store(out + i, x / (1.f + exp(-f)) * up, width - i);
  }
}

template <class T>
void gated(const Gated& op) {
#pragma omp parallel for if (op.rows * op.width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* gate_up = static_cast<const T*>(op.gate_up) + row * 2 * op.width;
    gate_row(static_cast<T*>(op.out) + row * op.width, gate_up, op.width, op.gate);
  }
}

template <class T>
void sigmoid_gated(const SigmoidGated& op) {
#pragma omp parallel for if (op.rows * op.width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    T* x = static_cast<T*>(op.x) + row * op.width;
    const T* gates = static_cast<const T*>(op.gates) + row * op.gate_width;
    const Floats first_gate = splat(load(gates, 1)[0]);
    for (int64_t i = 0; i < op.width; i += LANES) {
      const int64_t left = op.width - i;
      store(x + i, load(x + i, left) * sigmoid(op.gate_width == 1 ? first_gate : load(gates + i, left)), left);
    }
  }
}

// Normalises one head if `gains` are given, rotates element i with i + half, and multiplies by `factor`.
template <class T>
INLINE void rotate_head(const RopeStore& op, T* head, const float* gains, const float* cos_sin, float factor) {
  const int64_t dim = op.kv.head_dim, half = op.half;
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
  const int64_t dim = kv.head_dim, width = (op.heads + 2 * kv.kv_heads) * dim;
#pragma omp parallel for if (op.batch.tokens * width > kWorthThreads)
  for (int64_t token = 0; token < op.batch.tokens; ++token) {
    const int64_t slot = op.batch.slots[token], position = op.batch.positions[token];
    if (slot < 0) continue;  // padding
    T* row = static_cast<T*>(op.qkv) + token * width;
    for (int64_t head = 0; head < op.heads + kv.kv_heads; ++head) {
      const bool is_query = head < op.heads;
      const float factor = is_query && op.query_scales ? op.query_scales[position] : 1.f;
      rotate_head(op, row + head * dim, is_query ? op.q_norm : op.k_norm, op.rotations + position * 2 * op.half, factor);
    }
    for (int64_t head = 0; head < kv.kv_heads; ++head) {
      const int64_t key = kv.key_offset(slot / kv.block_size, head, slot % kv.block_size);
      T *new_key = row + (op.heads + head) * dim, *new_value = new_key + kv.kv_heads * dim;
      contain(new_key, new_value, dim);
      store_head(kv, key, new_key);
      store_head(kv, key + kv.key_to_value(), new_value);
    }
  }
}
