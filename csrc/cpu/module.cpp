// runtime.kernels._cpu: the kernel tables, called with raw addresses and without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"
#include "masks.h"
#include "penalties.h"
#include "queue.h"

namespace py = pybind11;
using namespace outrider;

namespace {

// An address from Python, usable as any pointer argument.
struct Pointer {
  uintptr_t address;
  template <class T>
  operator T*() const { return reinterpret_cast<T*>(address); }
};

// The tables that were built and that this CPU can run, fastest first.
py::dict supported_kernels() {
  py::dict tables;
  auto add = [&](const char* name, const Kernels* kernels) {
    if (kernels) tables[name] = py::cast(kernels, py::return_value_policy::reference);
  };
#ifdef __x86_64__
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (avx512_vnni && __builtin_cpu_supports("avx512bf16")) add("avx512bf16", &kAvx512Bf16);
  if (avx512_vnni) add("avx512vnni", &kAvx512Vnni);
  if (avx512) add("avx512", &kAvx512);
#ifdef HAS_AVX2_VNNI
  if (__builtin_cpu_supports("avxvnni")) add("avx2vnni", &kAvx2Vnni);
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add("avx2", &kAvx2);
#endif
  add("portable", &kPortable);
  return tables;
}

}  // namespace

template <>
struct py::detail::type_caster<Pointer> {
  PYBIND11_TYPE_CASTER(Pointer, const_name("int"));
  bool load(handle source, bool) {
    value.address = source.cast<uintptr_t>();
    return true;
  }
};

PYBIND11_MODULE(_cpu, module) {
  using P = Pointer;
  using N = int64_t;
  const py::call_guard<py::gil_scoped_release> no_gil;
  module.def("supported_kernels", supported_kernels);
  module.def("set_threads", [](int threads) { omp_set_num_threads(threads); });  // for the calling thread alone
  py::class_<Kernels>(module, "Kernels", py::module_local());
  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init([](P positions, P slots, P query_starts, P kv_lens, P table_starts, P block_ids, N tokens, N requests,
                       N group) {
        return Batch{positions, slots, query_starts, kv_lens, table_starts, block_ids, tokens, requests, group};
      }));
  py::class_<PagedKv>(module, "PagedKv", py::module_local())
      .def(py::init([](P data, N block_stride, N kv_heads, N block_size, N head_width, N head_dim) {
        return PagedKv{data, block_stride, kv_heads, block_size, head_width, head_dim};
      }));
  py::class_<Cells>(module, "Cells", py::module_local())
      .def(py::init([](P data, N block_stride, N block_bytes, N state_blocks, N log_blocks, N layer) {
        return Cells{data, block_stride, block_bytes, state_blocks, log_blocks, layer};
      }));
  py::class_<Weights>(module, "Weights", py::module_local())
      .def(py::init([](P values, N inputs) { return Weights{values, nullptr, nullptr, nullptr, nullptr, inputs, 0, 0}; }))
      .def(py::init([](P values, P scales, P zeros, P factors, P order, N inputs, N bits, N group) {
        return Weights{values, scales, zeros, factors, order, inputs, bits, group};
      }));
  py::class_<Activation>(module, "Activation", py::module_local())
      .def(py::init([](int gate, bool has_halves, float limit, float alpha) {
        return Activation{Gate(gate), has_halves, limit, alpha};
      }));
  py::class_<Router>(module, "Router", py::module_local())
      .def(py::init([](N chosen, bool renormalise, bool sigmoid, N groups, N chosen_groups, P biases, P scales) {
        return Router{chosen, renormalise, sigmoid, groups, chosen_groups, biases, scales};
      }));
  py::class_<Queue>(module, "Queue", py::module_local())
      .def(py::init<const Kernels&, bool>())
      .def("replay", &Queue::replay, no_gil)
      .def("linear",
           [](Queue& queue, int dtype, P out, P x, const Weights& weights, P bias, N rows, N inputs, N outputs,
              float scale, bool float_out, bool add) {
             queue.issue(&Kernels::linear, dtype, Linear{out, x, weights, bias, rows, inputs, outputs, scale, float_out, add});
           },
           no_gil)
      .def("experts",
           [](Queue& queue, int dtype, P out, P x, P logits, P gate_up_bias, P down_bias, const Weights& gate_up,
              const Weights& down, N rows, N hidden, N inner, N experts, const Activation& activation,
              const Router& router, float scale, bool add) {
             queue.issue(&Kernels::experts, dtype,
                         Experts{out, x, logits, gate_up_bias, down_bias, gate_up, down, rows, hidden, inner, experts,
                                 activation, router, scale, add});
           },
           no_gil)
      .def("rms_norm",
           [](Queue& queue, int dtype, P out, P x, P gains, N rows, N groups, N width, N row_stride, float eps, bool add) {
             queue.issue(&Kernels::rms_norm, dtype, RmsNorm{out, x, gains, rows, groups, width, row_stride, eps, add});
           },
           no_gil)
      .def("gated",
           [](Queue& queue, int dtype, P out, P x, P gates, N rows, N width, N gate_width, N x_stride, N gate_stride,
              int gate) {
             queue.issue(&Kernels::gated, dtype,
                         Gated{out, x, gates, rows, width, gate_width, x_stride, gate_stride, Gate(gate)});
           },
           no_gil)
      .def("rope_store",
           [](Queue& queue, int dtype, P qkv, const PagedKv& kv, const Batch& batch, P gains, P rotations,
              P query_scales, N norms, N heads, N half, float eps, bool shares_kv) {
             queue.issue(&Kernels::rope_store, dtype,
                         RopeStore{qkv, kv, batch, gains, rotations, query_scales, norms, heads, half, eps, shares_kv});
           },
           no_gil)
      .def("attention",
           [](Queue& queue, int dtype, P out, P qkv, P sinks, const PagedKv& kv, const Batch& batch, N heads,
              N qkv_stride, float scale, int window, bool causal) {
             queue.issue(&Kernels::attention, dtype,
                         Attention{out, qkv, sinks, kv, batch, heads, qkv_stride, scale, window, causal});
           },
           no_gil)
      .def("delta_rule",
           [](Queue& queue, int dtype, P out, P qkvz, P ba, P conv, P decay_rates, P step_biases, P gains,
              const Cells& cells, const Batch& batch, N key_heads, N value_heads, N key_dim, N value_dim, bool is_mamba,
              N record, float eps, float least_step, float most_step) {
             queue.issue(&Kernels::delta_rule, dtype,
                         DeltaRule{out, qkvz, ba, conv, decay_rates, step_biases, gains, cells, batch, key_heads,
                                   value_heads, key_dim, value_dim, is_mamba, record, eps, least_step, most_step});
           },
           no_gil)
      .def("quantise",
           [](const Queue& queue, int dtype, P codes, P scales, P zeros, P weights, P importance, N outputs, N inputs,
              N bits, N group, const std::vector<float>& overshoots, int refits) {
             queue.kernels.quantise(
                 DType(dtype), {codes, scales, zeros, weights, importance, outputs, inputs, bits, group, overshoots, refits});
           },
           no_gil)
      .def("sample",
           [](const Queue& queue, P out, P logits, P settings, N rows, N vocab) {
             queue.kernels.sample({out, logits, settings, rows, vocab});
           },
           no_gil);
  module.def(
      "penalise",
      [](P logits, P rows, P strengths, P block_ids, P tokens, N count, N vocab, N block_size) {
        penalise({logits, rows, strengths, block_ids, tokens, count, vocab, block_size});
      },
      no_gil);
  module.def(
      "mask",
      [](P logits, P chosen, P masks, N rows, N vocab, N words) { mask({logits, chosen, masks, rows, vocab, words}); },
      no_gil);
}
