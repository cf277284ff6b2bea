// runtime.executor.processes._ipc: rings and status rows over memory that Python maps.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ipc.h"

namespace py = pybind11;
using namespace outrider;

PYBIND11_MODULE(_ipc, module) {
  py::class_<Ring>(module, "Ring")
      .def(py::init([](uintptr_t address, size_t bytes) { return Ring(reinterpret_cast<char*>(address), bytes); }))
      .def("write",
           [](Ring& ring, const py::buffer& data) {
             const py::buffer_info view = data.request();
             return ring.write(static_cast<const char*>(view.ptr), view.size * view.itemsize);
           })
      .def("read", [](Ring& ring) {
        bool wake_producer;
        py::bytes bytes(ring.read(wake_producer));
        return py::make_tuple(bytes, wake_producer);
      });
  module.attr("STATUS_ROW_BYTES") = sizeof(StatusRow);
  module.def("publish", [](uintptr_t row, const std::vector<int64_t>& fields) {
    StatusRow::Values values = {};
    for (size_t i = 0; i < fields.size(); ++i) values.at(i) = fields[i];
    reinterpret_cast<StatusRow*>(row)->publish(values);
  });
  module.def("snapshot", [](uintptr_t row) {
    StatusRow::Values values;
    const int64_t sequence = reinterpret_cast<const StatusRow*>(row)->snapshot(values);
    return py::make_tuple(sequence, values);
  });
}
