// A mixture of experts. Each of a token's choices is a row, and the rows are sorted by expert, so that
// an expert's weights stream past once for all its tokens. A token's results are summed in the order
// of its own choices.

struct Routing {
  std::vector<int> expert, row;  // [tokens, chosen]: each choice's expert, and its place once sorted
  std::vector<float> share;      // [tokens, chosen]
  std::vector<int> starts;       // [experts + 1]: each expert's first row
  std::vector<int> active;       // the experts that have any rows
};

// Writes the indices of the `wanted` top merits, the first of equal ones first.
inline void pick_top(const float* merits, int count, int wanted, int* picked) {
  for (int rank = 0; rank < wanted; ++rank) {
    int best = -1;
    for (int index = 0; index < count; ++index) {
      const bool better = best < 0 || merits[index] > merits[best];
      if (better && std::find(picked, picked + rank, index) == picked + rank) best = index;
    }
    picked[rank] = best;
  }
}

// Gives minus infinity to the experts outside the top groups.
inline void keep_top_groups(const Router& router, float* merits, int experts) {
  const int size = experts / router.groups;
  std::vector<float> sums(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    const float* own = merits + group * size;
    int top[2];
    pick_top(own, size, 2, top);
    sums[group] = own[top[0]] + own[top[1]];
  }
  std::vector<int> kept(router.chosen_groups);
  pick_top(sums.data(), router.groups, router.chosen_groups, kept.data());
  for (int group = 0; group < router.groups; ++group) {
    if (!std::count(kept.begin(), kept.end(), group)) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

// Picks one token's top experts and their weights. A NaN logit is never the best, but makes the weights NaN.
inline void choose(const Router& router, const float* logits, int experts, int* chosen, float* shares) {
  static thread_local std::vector<float> buffer;
  float *scores = scratch(buffer, 2 * experts), *merits = scores + experts;
  const float peak = *std::max_element(logits, logits + experts);
  float of_all = 0, of_chosen = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const float logit = logits[expert];
    of_all += scores[expert] = router.sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit - peak);
    merits[expert] = router.sigmoid ? scores[expert] + router.score_biases[expert] : logit;
  }
  if (router.groups > 1) keep_top_groups(router, merits, experts);
  pick_top(merits, experts, router.chosen, chosen);
  for (int rank = 0; rank < router.chosen; ++rank) of_chosen += shares[rank] = scores[chosen[rank]];
  const float total = router.renormalise ? of_chosen + 1e-20f : router.sigmoid ? 1 : of_all;
  for (int rank = 0; rank < router.chosen; ++rank) {
    shares[rank] /= std::isnan(of_all) ? NAN : total;
    if (router.weight_scales) shares[rank] *= router.weight_scales[chosen[rank]];
  }
}

inline Routing route(const Experts& op) {
  const size_t choices = op.rows * op.router.chosen;
  Routing routing{std::vector<int>(choices), std::vector<int>(choices), std::vector<float>(choices),
                  std::vector<int>(op.experts + 1), {}};
#pragma omp parallel for if (op.rows > 32)
  for (int64_t token = 0; token < op.rows; ++token) {
    const int64_t first = token * op.router.chosen;
    choose(op.router, op.router_logits + token * op.experts, op.experts, &routing.expert[first], &routing.share[first]);
  }
  for (size_t choice = 0; choice < choices; ++choice) routing.row[choice] = routing.starts[routing.expert[choice] + 1]++;
  for (int expert = 0; expert < op.experts; ++expert) {
    if (routing.starts[expert + 1]) routing.active.push_back(expert);
    routing.starts[expert + 1] += routing.starts[expert];
  }
  for (size_t choice = 0; choice < choices; ++choice) routing.row[choice] += routing.starts[routing.expert[choice]];
  return routing;
}

// Multiplies each expert's rows by its own weights. Every thread of the parallel region calls this. A task is
// kWidestStrip outputs, which is a whole number of strips for tiles of any height.
template <class T, class Rows>
void multiply_by_expert(const Linear& op, const Rows& x, const Routing& routing) {
  const int64_t groups = ceil_div(op.outputs, kWidestStrip), tasks = routing.active.size() * groups;
  // Long runs of tasks keep the weights streaming, and several runs for each thread even out the experts' loads.
  const int64_t run = std::clamp<int64_t>(tasks / (4 * omp_get_num_threads()), 1, groups);
#pragma omp for schedule(dynamic, run)
  for (int64_t task = 0; task < tasks; ++task) {
    const int expert = routing.active[task / groups], start = routing.starts[expert];
    const int64_t count = routing.starts[expert + 1] - start, blocks = ceil_div(count, kBlockRows);
    const int64_t begin = task % groups * kWidestStrip, end = std::min(begin + kWidestStrip, op.outputs);
    Linear own = op;
    if (op.bias) own.bias = static_cast<const T*>(op.bias) + expert * op.outputs;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = count * block / blocks, rows = count * (block + 1) / blocks - first;
      const int64_t width = x.strip_width(rows);
      for (int64_t covered = begin; covered < end; covered += width) {
        multiply_strip(own, x, start + first, rows, Strip(op.outputs, width, covered), expert);
      }
    }
  }
}

// Leaves the activation of a row in its first `width` elements.
template <class T>
INLINE void activate_row(T* row, int64_t width, const Activation& activation) {
  const T* right = activation.has_halves ? row + width : row;
  const Floats limit = splat(activation.limit);
  for (int64_t i = 0; i < width; i += LANES) {
    const Floats left = load(row + i, width - i), up = load(right + i, width - i);
    if (activation.limit) {
      const Floats gate = min(limit, left);
      store(row + i, gate * sigmoid(activation.alpha * gate) * (1.f + max(-limit, min(limit, up))), width - i);
    } else {
      store(row + i, activate(left, activation.gate) * up, width - i);
    }
  }
}

template <class T, class Inputs, class Activations>
void mix(const Experts& op, const Inputs& inputs, const Activations& activations) {
  const Routing routing = route(op);
  const int64_t rows = op.rows * op.router.chosen, hidden = op.hidden, inner = op.inner;
  const int64_t chosen = op.router.chosen, wide = op.activation.has_halves ? 2 * inner : inner;
  static thread_local std::vector<float> buffers[2];
  T* gate_up = reinterpret_cast<T*>(scratch(buffers[0], ceil_div(rows * wide * sizeof(T), sizeof(float))));
  float* results = scratch(buffers[1], rows * hidden);
#pragma omp parallel
  {
#pragma omp for schedule(static)
    for (int64_t choice = 0; choice < rows; ++choice) {
      inputs.set(routing.row[choice], static_cast<const T*>(op.x) + choice / chosen * hidden, routing.expert[choice]);
    }
    const Linear first = {gate_up, nullptr, op.gate_up, op.gate_up_bias, rows, hidden, wide, 1.f, false, false};
    multiply_by_expert<T>(first, inputs, routing);
#pragma omp for schedule(static)
    for (int64_t choice = 0; choice < rows; ++choice) {
      T* own = gate_up + routing.row[choice] * wide;
      activate_row(own, inner, op.activation);
      activations.set(routing.row[choice], own, routing.expert[choice]);
    }
    const Linear second = {results, nullptr, op.down, op.down_bias, rows, inner, hidden, op.scale, true, false};
    multiply_by_expert<T>(second, activations, routing);
#pragma omp for schedule(static) nowait
    for (int64_t token = 0; token < op.rows; ++token) {
      T* out = static_cast<T*>(op.out) + token * hidden;
      for (int64_t i = 0; i < hidden; i += LANES) {
        Floats sum = {};
        for (int64_t choice = token * chosen; choice < (token + 1) * chosen; ++choice) {
          sum = fma(splat(routing.share[choice]), load(results + routing.row[choice] * hidden + i, hidden - i), sum);
        }
        store(out + i, op.add ? sum + load(out + i, hidden - i) : sum, hidden - i);
      }
    }
  }
}

template <class T>
void experts(const Experts& op) {
  static thread_local std::vector<float> buffers[2];
  const int64_t rows = op.rows * op.router.chosen;
  with_rows_for<T>(op.gate_up, buffers[0], rows, op.hidden, [&](const auto& inputs) {
    with_rows_for<T>(op.down, buffers[1], rows, op.inner, [&](const auto& activations) { mix<T>(op, inputs, activations); });
  });
}
