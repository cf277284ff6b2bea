// runtime.model._staging: packs a batch's integers. In Python this would be most of the time between two forwards.
#include <pybind11/pybind11.h>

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

// One cache group's part of a batch. A group with a block size of 0 holds no positions, so its tokens have no slots.
struct Group {
  int32_t block_size;
  Words slots, table_starts;

  // `first` is the index of the first of `blocks` in the request's whole table.
  void add(Words& tables, py::handle blocks, int32_t first, int32_t start, int32_t end) {
    const auto offset = int32_t(tables.size());
    append(tables, blocks);
    table_starts.push_back(offset - first);
    for (int32_t position = start; block_size && position < end; ++position) {
      if (position / block_size < first) throw std::out_of_range("a position's block has been freed");
      slots.push_back(tables.at(offset - first + position / block_size) * block_size + position % block_size);
    }
  }
};

// `sizes` are those of the sections that runtime/model/staging.py describes. The block tables follow them.
py::bytearray pack(const py::sequence& chunks, const py::sequence& block_sizes, const py::sequence& sizes) {
  const auto name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  static const py::handle kTokens = name("tokens"), kStart = name("start"), kBlocks = name("blocks");
  static const py::handle kOtherGroups = name("other_groups"), kFirst = name("first");
  Words ids, positions, query_starts{0}, kv_lens, tables;
  std::vector<Group> groups;
  for (const py::handle size : block_sizes) groups.push_back({size.cast<int32_t>()});
  for (const py::object chunk : chunks) {
    const size_t first_row = ids.size();
    append(ids, chunk.attr(kTokens));
    const int32_t start = chunk.attr(kStart).cast<int32_t>(), end = start + int32_t(ids.size() - first_row);
    for (int32_t position = start; position < end; ++position) positions.push_back(position);
    query_starts.push_back(int32_t(ids.size()));
    kv_lens.push_back(end);
    groups[0].add(tables, chunk.attr(kBlocks), 0, start, end);
    for (size_t i = 1; i < groups.size(); ++i) {
      const py::object own = chunk.attr(kOtherGroups)[py::int_(i - 1)];
      groups[i].add(tables, own.attr(kBlocks), own.attr(kFirst).cast<int32_t>(), start, end);
    }
  }
  Words packed;
  size_t section = 0;
  const auto add_section = [&](const Words& words, int32_t padding) {
    const auto size = sizes[section++].cast<size_t>();
    if (words.size() > size) throw std::length_error("the batch is larger than its shape");
    packed.insert(packed.end(), words.begin(), words.end());
    packed.insert(packed.end(), size - words.size(), padding);
  };
  add_section(ids, 0);
  add_section(positions, 0);
  add_section(query_starts, int32_t(ids.size()));
  add_section(kv_lens, 0);
  for (const Group& group : groups) {
    add_section(group.slots, -1);
    add_section(group.table_starts, 0);
  }
  packed.insert(packed.end(), tables.begin(), tables.end());
  return py::bytearray(reinterpret_cast<const char*>(packed.data()), packed.size() * sizeof(int32_t));
}

}  // namespace

PYBIND11_MODULE(_staging, module) { module.def("pack", &pack); }
