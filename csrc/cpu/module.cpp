// runtime.kernels._cpu: the kernel tables, called with raw addresses and without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"
#include "layers.h"

namespace py = pybind11;
using namespace outrider;

namespace {

// An address from Python, usable as any pointer argument.
struct Pointer {
  uintptr_t address;
  template <class T>
  operator T*() const { return reinterpret_cast<T*>(address); }
};

// The tables that this CPU can run, fastest first.
py::dict supported_kernels() {
  py::dict tables;
  auto add = [&](const char* name, const Kernels& kernels) {
    tables[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#ifdef __x86_64__
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) add("avx512bf16", kAvx512Bf16);
  if (avx512) add("avx512", kAvx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add("avx2", kAvx2);
#endif
  add("portable", kPortable);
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
  module.def("set_threads", [](int threads) { omp_set_num_threads(threads); });  // of the calling thread alone
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("linear",
           [](const Kernels& k, int dtype, P out, P x, P weights, P bias, N rows, N inputs, N outputs,
              bool float_out) { k.linear(DType(dtype), {out, x, weights, bias, rows, inputs, outputs, float_out}); },
           no_gil)
      .def("add_rms_norm",
           [](const Kernels& k, int dtype, P out, P residual, P delta, P weight, N rows, N width, float eps) {
             k.add_rms_norm(DType(dtype), {out, residual, delta, weight, rows, width, eps});
           },
           no_gil)
      .def("silu_mul",
           [](const Kernels& k, int dtype, P out, P gate_up, N rows, N width) {
             k.silu_mul(DType(dtype), {out, gate_up, rows, width});
           },
           no_gil)
      .def("rope_store",
           [](const Kernels& k, int dtype, P qkv, P cache, N block_stride, N kv_heads, N block_size, N head_dim,
              P q_norm, P k_norm, P rotations, P positions, P slots, N tokens, N heads, float eps) {
             const PagedKv kv{cache, block_stride, kv_heads, block_size, head_dim};
             k.rope_store(DType(dtype), {qkv, kv, q_norm, k_norm, rotations, positions, slots, tokens, heads, eps});
           },
           no_gil)
      .def("attention",
           [](const Kernels& k, int dtype, P out, P qkv, P cache, N block_stride, N kv_heads, N block_size,
              N head_dim, P query_starts, P kv_lens, P table_starts, P block_ids, N requests, N heads) {
             const PagedKv kv{cache, block_stride, kv_heads, block_size, head_dim};
             k.attention(DType(dtype), {out, qkv, kv, query_starts, kv_lens, table_starts, block_ids, requests, heads});
           },
           no_gil)
      .def("layers",
           [](const Kernels& k, int dtype, P layers, const std::vector<uintptr_t>& caches, N block_stride, N kv_heads,
              N block_size, N head_dim, P residual, P narrow, P middle, P wide, P rotations, P positions, P slots,
              P query_starts, P kv_lens, P table_starts, P block_ids, N tokens, N hidden, N inner, N requests, N heads,
              float eps) {
             const PagedKv kv{nullptr, block_stride, kv_heads, block_size, head_dim};
             run_layers(k, DType(dtype),
                        {layers, caches, residual, narrow, middle, wide, hidden, inner,
                         {wide, kv, nullptr, nullptr, rotations, positions, slots, tokens, heads, eps},
                         {middle, wide, kv, query_starts, kv_lens, table_starts, block_ids, requests, heads}});
           },
           no_gil)
      .def("sample",
           [](const Kernels& k, P out, P logits, P settings, N rows, N vocab) {
             k.sample({out, logits, settings, rows, vocab});
           },
           no_gil);
}
