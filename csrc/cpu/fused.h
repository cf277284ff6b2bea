// The per-token operations between the matrix products. Arithmetic is float32, rounded once.

constexpr int64_t kWorthThreads = 1 << 14;  // elements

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
void add_rms_norm(const AddRmsNorm& op) {
  const int64_t width = op.width;
  const T* weight = static_cast<const T*>(op.weight);
#pragma omp parallel for if (op.rows * width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    T* residual = static_cast<T*>(op.residual) + row * width;
    T* out = static_cast<T*>(op.out) + row * width;
    if (op.delta) {
      const T* delta = static_cast<const T*>(op.delta) + row * width;
      for (int64_t i = 0; i < width; i += LANES) {
        store(residual + i, load(residual + i, width - i) + load(delta + i, width - i), width - i);
      }
    }
    const float scale = inverse_rms(residual, width, op.eps);
    for (int64_t i = 0; i < width; i += LANES) {
      store(out + i, load(residual + i, width - i) * scale * load(weight + i, width - i), width - i);
    }
  }
}

template <class T>
void silu_mul(const SiluMul& op) {
  const int64_t width = op.width;
#pragma omp parallel for if (op.rows * width > kWorthThreads)
  for (int64_t row = 0; row < op.rows; ++row) {
    const T* gate = static_cast<const T*>(op.gate_up) + row * 2 * width;
    T* out = static_cast<T*>(op.out) + row * width;
    for (int64_t i = 0; i < width; i += LANES) {
      Floats g = load(gate + i, width - i), up = load(gate + width + i, width - i);
      store(out + i, g / (1.f + exp(-g)) * up, width - i);
    }
  }
}

// Normalises one head if `norm` is given, and rotates element i with i + half.
template <class T>
INLINE void rotate_head(T* head, const T* norm, const float* cos_sin, int64_t half, float eps) {
  const float scale = norm ? inverse_rms(head, 2 * half, eps) : 1.f;
  for (int64_t i = 0; i < half; i += LANES) {
    const int64_t left = half - i;
    Floats a = load(head + i, left), b = load(head + half + i, left);
    if (norm) {
      a = a * scale * load(norm + i, left);
      b = b * scale * load(norm + half + i, left);
    }
    Floats cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    store(head + i, fma(a, cos, -(b * sin)), left);
    store(head + half + i, fma(b, cos, a * sin), left);
  }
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
void rope_store(const RopeStore& op) {
  const PagedKv& kv = op.kv;
  const int64_t dim = kv.head_dim, width = (op.heads + 2 * kv.kv_heads) * dim;
#pragma omp parallel for if (op.tokens * width > kWorthThreads)
  for (int64_t token = 0; token < op.tokens; ++token) {
    const int64_t slot = op.slots[token];
    if (slot < 0) continue;  // padding
    T* row = static_cast<T*>(op.qkv) + token * width;
    for (int64_t head = 0; head < op.heads + kv.kv_heads; ++head) {
      const T* norm = static_cast<const T*>(head < op.heads ? op.q_norm : op.k_norm);
      rotate_head(row + head * dim, norm, op.rotations + op.positions[token] * dim, dim / 2, op.eps);
    }
    for (int64_t head = 0; head < kv.kv_heads; ++head) {
      T* key = static_cast<T*>(kv.data) + kv.key_offset(slot / kv.block_size, head, slot % kv.block_size);
      T *new_key = row + (op.heads + head) * dim, *new_value = new_key + kv.kv_heads * dim;
      contain(new_key, new_value, dim);
      std::memcpy(key, new_key, dim * sizeof(T));
      std::memcpy(key + kv.key_to_value(), new_value, dim * sizeof(T));
    }
  }
}
