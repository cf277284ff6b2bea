// The gated delta rule and Mamba-2. A task is one value head of one request, which shares nothing that it writes.
//
// A position has the same arithmetic whether it is new or replayed from the log, and a saved state is exact. So a
// result does not depend on how its request was cut into chunks.

// Copies between `local` and the bytes from `offset` on of some blocks, taken end to end.
template <bool kToBlocks>
INLINE void copy_paged(const Cells& cells, const int32_t* blocks, int64_t offset, void* local, int64_t bytes) {
  for (char* at = static_cast<char*>(local); bytes > 0;) {
    const int64_t within = offset % cells.block_bytes, count = std::min(bytes, cells.block_bytes - within);
    char* paged = cells.data + blocks[offset / cells.block_bytes] * cells.block_stride + within;
    std::memcpy(kToBlocks ? paged : at, kToBlocks ? at : paged, count);
    at += count, offset += count, bytes -= count;
  }
}

// One position's inputs to the recurrence, and room for its output.
struct DeltaStep {
  float *q, *k, *v, *out;  // `out` is null for a position that is only replayed
  float decay, strength;
};

// Takes kVectors of the matrix's columns through some steps. Columns do not mix, and these few stay in the cache.
template <bool kCorrects, int kVectors>
INLINE void advance_columns(float* matrix, int64_t key_dim, int64_t value_dim, int64_t column, int64_t left,
                            const DeltaStep* steps, int count) {
  Floats recalled[kVectors] = {};  // k S, for the step to come; Mamba-2 leaves it 0
  for (int64_t i = 0; kCorrects && i < key_dim; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      recalled[v] = fma(splat(steps->k[i]), load(matrix + i * value_dim + column + v * LANES, left), recalled[v]);
    }
  }
  for (int t = 0; t < count; ++t) {
    const DeltaStep step = steps[t];
    const float* next_k = steps[std::min(t + 1, count - 1)].k;
    Floats correction[kVectors], out[kVectors] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      correction[v] = step.strength * fma(splat(-step.decay), recalled[v], load(step.v + column + v * LANES, left));
      recalled[v] = Floats{};
    }
    auto update = [&](auto with_output) __attribute__((always_inline)) {
      float* row = matrix + column;
      for (int64_t i = 0; i < key_dim; ++i, row += value_dim) {
        const Floats q = splat(step.q[i]), k = splat(step.k[i]), next = splat(next_k[i]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats updated = fma(k, correction[v], step.decay * load(row + v * LANES, left));
          store(row + v * LANES, updated, left);
          if constexpr (kCorrects) recalled[v] = fma(next, updated, recalled[v]);
          if constexpr (with_output) out[v] = fma(q, updated, out[v]);
        }
      }
    };
    if (!step.out) {
      update(std::false_type{});
      continue;
    }
    update(std::true_type{});
    UNROLL for (int v = 0; v < kVectors; ++v) store(step.out + column + v * LANES, out[v], left);
  }
}

template <bool kCorrects>
void advance(float* matrix, int64_t key_dim, int64_t value_dim, const DeltaStep* steps, int count) {
  constexpr int kVectors = LANES == 16 ? 4 : 3;  // Each vector needs three registers.
  int64_t column = 0;
  for (; column + kVectors * LANES <= value_dim; column += kVectors * LANES) {
    advance_columns<kCorrects, kVectors>(matrix, key_dim, value_dim, column, LANES, steps, count);
  }
  for (; column < value_dim; column += LANES) {
    advance_columns<kCorrects, 1>(matrix, key_dim, value_dim, column, value_dim - column, steps, count);
  }
}

INLINE float sum_of_squares(const float* x, int64_t count) {
  Floats squares = {};
  for (int64_t i = 0; i < count; i += LANES) squares = fma(load(x + i, count - i), load(x + i, count - i), squares);
  return sum_lanes(squares);
}

INLINE void give_length(float* x, int64_t count, float length) {
  const float factor = length / std::sqrt(sum_of_squares(x, count) + 1e-6f);
  for (int64_t i = 0; i < count; i += LANES) store(x + i, load(x + i, count - i) * factor, count - i);
}

template <class T>
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& op, int request, int64_t head)
      : op_(op),
        head_(head),
        end_(op.batch.kv_lens[request]),
        start_(end_ - (op.batch.query_starts[request + 1] - op.batch.query_starts[request])),
        first_row_(op.batch.query_starts[request]),
        cell_blocks_(op.cells.state_blocks + op.cells.log_blocks),
        cells_(op.batch.block_ids + op.batch.table_starts[request] - 2 * cell_blocks_) {
    static thread_local std::vector<float> buffer;
    const int64_t matrix_size = op.key_dim * op.value_dim, cell_size = kCellPositions * op.record;
    state_size_ = matrix_size + (kConvWidth - 1) * op.record;
    matrix_ = scratch(buffer, state_size_ + 3 * cell_size + op.record);
    records_ = matrix_ + matrix_size;
    inputs_ = matrix_ + state_size_ + cell_size;
    outputs_ = inputs_ + cell_size;
    record_ = reinterpret_cast<T*>(outputs_ + cell_size);
    const int64_t keys = op.key_heads * op.key_dim, key = head / (op.value_heads / op.key_heads) * op.key_dim;
    channels_ = 2 * keys + op.value_heads * op.value_dim;
    parts_[0] = {key, 0, op.key_dim};
    parts_[1] = {keys + key, op.key_dim, op.key_dim};
    parts_[2] = {2 * keys + head * op.value_dim, 2 * op.key_dim, op.value_dim};
  }

  void run() {
    int first = start_ - start_ % kCellPositions;
    if (first) copy_state<false>(first);
    else std::fill_n(matrix_, state_size_, 0.f);
    for (; first < end_; first += kCellPositions) {
      const int count = std::min(kCellPositions, end_ - first);
      DeltaStep steps[kCellPositions];
      for (int entry = 0; entry < count; ++entry) steps[entry] = prepare(first + entry);
      (op_.is_mamba ? advance<false> : advance<true>)(matrix_, op_.key_dim, op_.value_dim, steps, count);
      for (int entry = std::max(0, start_ - first); entry < count; ++entry) finish(first + entry, steps[entry]);
      if (count < kCellPositions) break;
      std::copy_n(records_ + kCellPositions * op_.record, (kConvWidth - 1) * op_.record, records_);
      if (is_kept(first + kCellPositions)) copy_state<true>(first + kCellPositions);
    }
  }

 private:
  // This head's share of q, k or v.
  struct Part {
    int64_t channel, in_record, size;
  };

  bool is_kept(int position) const { return position / kCellPositions + 1 >= end_ / kCellPositions; }
  const int32_t* cell_of(int position) const { return cells_ + position / kCellPositions % 2 * cell_blocks_; }
  int64_t place() const { return op_.cells.layer * op_.value_heads + head_; }
  int64_t row_of(int position) const { return first_row_ + position - start_; }
  const T* qkvz_of(int position) const {
    return static_cast<const T*>(op_.qkvz) + row_of(position) * (channels_ + op_.value_heads * op_.value_dim);
  }

  template <bool kToCell>
  void copy_state(int position) {
    const int64_t bytes = state_size_ * sizeof(float);
    copy_paged<kToCell>(op_.cells, cell_of(position), place() * bytes, matrix_, bytes);
  }

  template <bool kToLog>
  void copy_record(int position) {
    const int64_t log_size = op_.cells.log_blocks * op_.cells.block_bytes / sizeof(T);
    const int64_t at = position % kCellPositions * log_size / kCellPositions + place() * op_.record;
    const int32_t* log = cell_of(position) + op_.cells.state_blocks;
    copy_paged<kToLog>(op_.cells, log, at * sizeof(T), record_, op_.record * sizeof(T));
  }

  void take_new_record(int position) {
    for (const Part& part : parts_) std::copy_n(qkvz_of(position) + part.channel, part.size, record_ + part.in_record);
    const int64_t gates = op_.is_mamba ? 1 : 2;
    const T* b = static_cast<const T*>(op_.ba) + row_of(position) * gates * op_.value_heads + head_;
    T* rest = record_ + 2 * op_.key_dim + op_.value_dim;
    std::fill(rest, record_ + op_.record, T{});
    rest[0] = b[0], rest[1] = b[(gates - 1) * op_.value_heads];
    if (is_kept(position)) copy_record<true>(position);
  }

  DeltaStep prepare(int position) {
    if (position < start_) copy_record<false>(position);
    else take_new_record(position);
    const int64_t record = op_.record, entry = position % kCellPositions;
    float *window = records_ + entry * record, *newest = window + (kConvWidth - 1) * record;
    for (int64_t i = 0; i < record; i += LANES) store(newest + i, load(record_ + i, record - i), record - i);

    float* inputs = inputs_ + entry * record;
    for (const Part& part : parts_) {
      for (int64_t i = 0; i < part.size; i += LANES) {
        const int64_t left = part.size - i, at = part.in_record + i;
        Floats sum = op_.is_mamba ? load(op_.conv + kConvWidth * channels_ + part.channel + i, left) : Floats{};
        UNROLL for (int tap = 0; tap < kConvWidth; ++tap) {
          sum = fma(load(op_.conv + tap * channels_ + part.channel + i, left), load(window + tap * record + at, left), sum);
        }
        store(inputs + at, sum * sigmoid(sum), left);
      }
    }
    float *q = inputs, *k = q + op_.key_dim, *v = k + op_.key_dim;
    const float* ba = newest + 2 * op_.key_dim + op_.value_dim;
    const float a = ba[1] + op_.step_biases[head_], softplus = a > 20 ? a : std::log1p(std::exp(a));
    const float step = std::clamp(softplus, op_.least_step, op_.most_step);
    float* out = position < start_ ? nullptr : outputs_ + entry * record;
    const float log_decay = -op_.decay_rates[head_] * step;
    const float decay = log_decay < -50 ? 0 : std::exp(log_decay);  // Subnormals are slow on some CPUs.
    if (op_.is_mamba) return {q, k, v, out, decay, step};
    give_length(q, op_.key_dim, 1 / std::sqrt(float(op_.key_dim)));
    give_length(k, op_.key_dim, 1);
    return {q, k, v, out, decay, 1 / (1 + std::exp(-ba[0]))};
  }

  void finish(int position, const DeltaStep& step) {
    const int64_t dim = op_.value_dim;
    const float scale = 1 / std::sqrt(sum_of_squares(step.out, dim) / dim + op_.eps);
    const T* z = qkvz_of(position) + channels_ + head_ * dim;
    T* out = static_cast<T*>(op_.out) + (row_of(position) * op_.value_heads + head_) * dim;
    for (int64_t i = 0; i < dim; i += LANES) {
      const int64_t left = dim - i;
      const Floats gate = load(z + i, left), recalled = load(step.out + i, left);
      const Floats y = op_.is_mamba ? fma(splat(op_.gains[head_]), load(step.v + i, left), recalled)
                                    : recalled * scale * load(op_.gains + i, left);
      store(out + i, y * gate * sigmoid(gate), left);
    }
  }

  const DeltaRule& op_;
  const int64_t head_;
  const int end_, start_;  // the chunk's positions
  const int64_t first_row_, cell_blocks_;
  const int32_t* const cells_;
  int64_t channels_, state_size_;
  Part parts_[3];
  // A state is the matrix and the records before a cell. The cell's own records follow them.
  float *matrix_, *records_, *inputs_, *outputs_;
  T* record_;
};

template <class T>
void delta_rule(const DeltaRule& op) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < op.batch.requests * op.value_heads; ++task) {
    const int request = task / op.value_heads;
    const bool is_padding = op.batch.query_starts[request] == op.batch.query_starts[request + 1];
    if (!is_padding) DeltaHead<T>(op, request, task % op.value_heads).run();
  }
}
