// A mixture of experts. Each of a token's choices is a row, and the rows are sorted by expert, so that
// an expert's weights stream past once for all its tokens. A token's results are summed in the order
// of its own choices.

struct Routing {
  std::vector<int> expert, row;  // [tokens, chosen]: each choice's expert, and its place once sorted
  std::vector<float> share;      // [tokens, chosen]
  std::vector<int> starts;       // [experts + 1]: each expert's first row
  std::vector<int> active;       // the experts that have any rows
};

// Picks one token's top experts and their softmax weights. A NaN logit is never the best, but makes the weights NaN.
inline void choose(const Experts& op, const float* logits, int* chosen, float* shares) {
  for (int rank = 0; rank < op.chosen; ++rank) {
    int best = -1;
    for (int expert = 0; expert < op.experts; ++expert) {
      const bool better = best < 0 || logits[expert] > logits[best];
      if (better && std::find(chosen, chosen + rank, expert) == chosen + rank) best = expert;
    }
    chosen[rank] = best;
  }
  auto weight = [&](int expert) { return std::exp(logits[expert] - logits[chosen[0]]); };
  float of_chosen = 0, of_all = 0;
  for (int rank = 0; rank < op.chosen; ++rank) of_chosen += shares[rank] = weight(chosen[rank]);
  for (int expert = 0; expert < op.experts; ++expert) of_all += weight(expert);
  const float total = op.renormalise && !std::isnan(of_all) ? of_chosen : of_all;
  for (int rank = 0; rank < op.chosen; ++rank) shares[rank] /= total;
}

inline Routing route(const Experts& op) {
  const size_t choices = op.rows * op.chosen;
  Routing routing{std::vector<int>(choices), std::vector<int>(choices), std::vector<float>(choices),
                  std::vector<int>(op.experts + 1), {}};
#pragma omp parallel for if (op.rows > 32)
  for (int64_t token = 0; token < op.rows; ++token) {
    const int64_t first = token * op.chosen;
    choose(op, op.router_logits + token * op.experts, &routing.expert[first], &routing.share[first]);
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
template <class Rows>
void multiply_by_expert(const Linear& op, const Rows& x, const Routing& routing) {
  const int64_t groups = ceil_div(op.outputs, kWidestStrip), tasks = routing.active.size() * groups;
  // Long runs of tasks keep the weights streaming, and several runs for each thread even out the experts' loads.
  const int64_t run = std::clamp<int64_t>(tasks / (4 * omp_get_num_threads()), 1, groups);
#pragma omp for schedule(dynamic, run)
  for (int64_t task = 0; task < tasks; ++task) {
    const int expert = routing.active[task / groups], start = routing.starts[expert];
    const int64_t count = routing.starts[expert + 1] - start, blocks = ceil_div(count, kBlockRows);
    const int64_t first_column = task % groups * kWidestStrip, end = std::min(first_column + kWidestStrip, op.outputs);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = count * block / blocks, rows = count * (block + 1) / blocks - first;
      for (int64_t column = first_column; column < end; column += x.strip_width(rows)) {
        multiply_strip(op, x, start + first, rows, column, expert);
      }
    }
  }
}

template <class T, class Inputs, class Activations>
void mix(const Experts& op, const Inputs& inputs, const Activations& activations) {
  const Routing routing = route(op);
  const int64_t rows = op.rows * op.chosen, hidden = op.hidden, inner = op.inner;
  static thread_local std::vector<float> buffers[2];
  T* gate_up = reinterpret_cast<T*>(scratch(buffers[0], ceil_div(rows * 2 * inner * sizeof(T), sizeof(float))));
  float* results = scratch(buffers[1], rows * hidden);
#pragma omp parallel
  {
#pragma omp for schedule(static)
    for (int64_t choice = 0; choice < rows; ++choice) {
      inputs.set(routing.row[choice], static_cast<const T*>(op.x) + choice / op.chosen * hidden, routing.expert[choice]);
    }
    multiply_by_expert({gate_up, nullptr, op.gate_up, nullptr, rows, hidden, 2 * inner, 1.f, false, false}, inputs, routing);
#pragma omp for schedule(static)
    for (int64_t choice = 0; choice < rows; ++choice) {
      T* own = gate_up + routing.row[choice] * 2 * inner;
      gate_row(own, own, inner, op.gate);
      activations.set(routing.row[choice], own, routing.expert[choice]);
    }
    multiply_by_expert({results, nullptr, op.down, nullptr, rows, inner, hidden, op.scale, true, false}, activations, routing);
#pragma omp for schedule(static) nowait
    for (int64_t token = 0; token < op.rows; ++token) {
      T* out = static_cast<T*>(op.out) + token * hidden;
      for (int64_t i = 0; i < hidden; i += LANES) {
        Floats sum = {};
        for (int64_t choice = token * op.chosen; choice < (token + 1) * op.chosen; ++choice) {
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
  const int64_t rows = op.rows * op.chosen;
  with_rows_for<T>(op.gate_up, buffers[0], rows, op.hidden, [&](const auto& inputs) {
    with_rows_for<T>(op.down, buffers[1], rows, op.inner, [&](const auto& activations) { mix<T>(op, inputs, activations); });
  });
}
