// out = (x W^T + bias) * scale on packed weights.

// Calls `use` with room for rows of activations, in the form that `weights` take.
template <class T, class Use>
INLINE void with_rows_for(const Weights& weights, std::vector<float>& buffer, int64_t rows, int64_t inputs, Use use) {
  if (weights.scales) use(IntegerRows<T>(buffer, rows, inputs, weights));
  else use(FloatRows<T>(buffer, rows, inputs));
}

template <class T, class Rows>
void multiply(const Linear& op, const Rows& x) {
  auto stage_row = [&](int64_t row) { x.set(row, static_cast<const T*>(op.x) + row * op.inputs, 0); };
  const bool few = op.rows <= kTileRows;  // So few rows are not worth a barrier.
  if (few) for (int64_t row = 0; row < op.rows; ++row) stage_row(row);
  const int64_t blocks = ceil_div(op.rows, kBlockRows);
#pragma omp parallel
  {
    if (!few) {
#pragma omp for schedule(static)
      for (int64_t row = 0; row < op.rows; ++row) stage_row(row);
    }
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = op.rows * block / blocks, rows = op.rows * (block + 1) / blocks - first;
      const int64_t width = x.strip_width(rows);
#pragma omp for schedule(static) nowait
      for (int64_t covered = 0; covered < op.outputs; covered += width) {
        multiply_strip(op, x, first, rows, Strip(op.outputs, width, covered), 0);
      }
    }
  }
}

template <class T>
void linear(const Linear& op) {
  static thread_local std::vector<float> buffer;
  with_rows_for<T>(op.weights, buffer, op.rows, op.inputs, [&](const auto& x) { multiply<T>(op, x); });
}
