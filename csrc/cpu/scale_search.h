// The search of runtime/kernels/scale_search.py, step for step. Each lane has one output's group.

struct Grid {
  Floats scale, zero;  // the zero is in codes
};

// Fit is not a std::pair, because that template is compiled without this file's vector instructions.
struct Fit {
  Floats error;  // a grid's weighted squared error
  Grid fitted;   // the grid that fits its codes best
};

class GroupSearch {
 public:
  GroupSearch(const Quantise& op, const Floats* weights, const float* importance)
      : op_(op), weights_(weights), importance_(importance), top_((1 << op.bits) - 1), zero_unit_((1 << op.bits) / 256.f) {}

  Grid best() const {
    Floats low = {}, high = {}, least_error = splat(INFINITY);
    for (int i = 0; i < op_.group; ++i) low = min(low, weights_[i]), high = max(high, weights_[i]);
    Grid best = {splat(NAN), {}};  // This grid stays if a weight is not finite.
    for (float overshoot : op_.overshoots) {
      const Floats scale = stored_scale((high - low) / (top_ + overshoot));
      Grid grid = {scale, stored_zero(top_ / 2 - (high + low) / 2 / scale)};
      for (int refit = 0; refit <= op_.refits; ++refit) {
        const auto [error, fitted] = fit(grid);
        const Ints better = error < least_error;
        best = {better ? grid.scale : best.scale, better ? grid.zero : best.zero};
        least_error = better ? error : least_error;
        grid = fitted;
      }
    }
    return best;
  }

  INLINE Floats code(int i, Floats inverse_scale, Floats zero) const {
    return rounded(min(max(fma(weights_[i], inverse_scale, zero), Floats{}), splat(top_)));
  }

  INLINE Ints zero_as_stored(Floats zero) const { return to_int(zero / zero_unit_); }

 private:
  static INLINE Floats rounded(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }
  static INLINE Floats stored_scale(Floats scale) { return from_f16(to_f16(max(scale, splat(0x1p-24f)))); }
  INLINE Floats stored_zero(Floats zero) const {
    return rounded(min(max(zero / zero_unit_, Floats{}), splat(255))) * zero_unit_;
  }

  Fit fit(Grid grid) const {
    const Floats inverse_scale = 1.f / grid.scale;
    Floats error = {}, steps = {}, squares = {}, misses = {}, products = {};
    float total = 0;
    for (int i = 0; i < op_.group; ++i) {
      const Floats step = code(i, inverse_scale, grid.zero) - grid.zero, miss = fma(-step, grid.scale, weights_[i]);
      const Floats weighted_step = step * importance_[i], weighted_miss = miss * importance_[i];
      total += importance_[i], steps += weighted_step, misses += weighted_miss;
      error = fma(weighted_miss, miss, error);
      squares = fma(weighted_step, step, squares), products = fma(weighted_step, miss, products);
    }
    const Floats slope = (total * products - steps * misses) / (total * squares - steps * steps);
    const Floats intercept = (misses - slope * steps) / total, scale = stored_scale(grid.scale + slope);
    return {error, {scale, stored_zero(grid.zero - intercept / scale)}};
  }

  const Quantise& op_;
  const Floats* weights_;
  const float* importance_;
  float top_, zero_unit_;
};

template <class T>
void quantise_group(const Quantise& op, int64_t first_output, int64_t group) {
  const int outputs = std::min<int64_t>(LANES, op.outputs - first_output);
  const int64_t first = first_output * op.inputs + group * op.group, groups = op.inputs / op.group;
  Floats weights[kLargestGroup] = {};
  for (int lane = 0; lane < outputs; ++lane) {
    float row[kLargestGroup];
    to_floats(row, static_cast<const T*>(op.weights) + first + lane * op.inputs, op.group);
    for (int i = 0; i < op.group; ++i) weights[i][lane] = row[i];
  }
  const GroupSearch search(op, weights, op.importance + group * op.group);
  const Grid grid = search.best();
  const Floats inverse_scale = 1.f / grid.scale;
  for (int i = 0; i < op.group; i += 4) {
    Words four_codes = {};
    UNROLL for (int j = 0; j < 4; ++j) four_codes |= (Words)to_int(search.code(i + j, inverse_scale, grid.zero)) << 8 * j;
    for (int lane = 0; lane < outputs; ++lane) {
      const uint32_t word = four_codes[lane];
      std::memcpy(op.codes + first + lane * op.inputs + i, &word, sizeof word);
    }
  }
  const Halves scales = to_f16(grid.scale);
  const Ints zeros = search.zero_as_stored(grid.zero);
  for (int lane = 0; lane < outputs; ++lane) {
    const int64_t at = (first_output + lane) * groups + group;
    static_cast<uint16_t*>(op.scales)[at] = scales[lane], op.zeros[at] = zeros[lane];
  }
}

template <class T>
void quantise(const Quantise& op) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t output = 0; output < op.outputs; output += LANES) {
    for (int64_t group = 0; group < op.inputs / op.group; ++group) quantise_group<T>(op, output, group);
  }
}
