// runtime.model._staging: packs a batch's integers. In Python this would be most of the time between two forwards.
#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace py = pybind11;

namespace {

using Words = std::vector<int32_t>;

void append(Words& words, py::handle integers) {
  const auto items = py::reinterpret_steal<py::object>(PySequence_Fast(integers.ptr(), "integers are needed"));
  if (!items) throw py::error_already_set();
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
    words.push_back(int32_t(PyLong_AsLong(PySequence_Fast_GET_ITEM(items.ptr(), i))));
  }
  if (PyErr_Occurred()) throw py::error_already_set();
}

// `sizes` are those of the sections that runtime/model/staging.py describes. The block tables follow them.
py::bytearray pack(const py::sequence& chunks, int32_t block_size, const py::sequence& sizes) {
  Words ids, positions, slots, query_starts{0}, kv_lens, table_starts, tables;
  for (const py::tuple chunk : chunks) {  // tokens, start, blocks, ..., state
    if (const py::object state = chunk[chunk.size() - 1]; !state.is_none()) append(tables, state.attr("cells"));
    const size_t first = ids.size(), table = tables.size();
    append(ids, chunk[0]);
    append(tables, chunk[2]);
    const int32_t start = chunk[1].cast<int32_t>(), end = start + int32_t(ids.size() - first);
    for (int32_t position = start; position < end; ++position) {
      positions.push_back(position);
      slots.push_back(tables.at(table + position / block_size) * block_size + position % block_size);
    }
    query_starts.push_back(int32_t(ids.size()));
    kv_lens.push_back(end);
    table_starts.push_back(int32_t(table));
  }
  const std::array sections{&ids, &positions, &slots, &query_starts, &kv_lens, &table_starts};
  const std::array<int32_t, 6> paddings{0, 0, -1, int32_t(ids.size()), 0, 0};
  Words packed;
  for (size_t i = 0; i < sections.size(); ++i) {
    const auto size = sizes[i].cast<size_t>();
    if (sections[i]->size() > size) throw std::length_error("the batch is larger than its shape");
    sections[i]->resize(size, paddings[i]);
    packed.insert(packed.end(), sections[i]->begin(), sections[i]->end());
  }
  packed.insert(packed.end(), tables.begin(), tables.end());
  return py::bytearray(reinterpret_cast<const char*>(packed.data()), packed.size() * sizeof(int32_t));
}

}  // namespace

PYBIND11_MODULE(_staging, module) { module.def("pack", &pack); }
