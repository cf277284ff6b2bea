// runtime.paged_kv._dma: the copy queue, and the CUDA objects that two processes share.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "queue.h"

namespace py = pybind11;
using namespace outrider;

namespace {

using SegmentRows = std::vector<std::array<int64_t, 4>>;

std::vector<Segment> segments_of(const SegmentRows& rows) {
  std::vector<Segment> segments;
  for (const auto& [cache_block, host_block, first, tokens] : rows) segments.push_back({cache_block, host_block, first, tokens});
  return segments;
}

}  // namespace

#ifdef OUTRIDER_CUDA
#include "cuda_objects.h"

namespace {

template <class Handle>
py::bytes to_bytes(const Handle& handle) { return py::bytes(reinterpret_cast<const char*>(&handle), sizeof handle); }

template <class Handle>
Handle from_bytes(const std::string& bytes) {
  Handle handle;
  if (bytes.size() != sizeof handle) throw std::invalid_argument("not a CUDA IPC handle");
  std::memcpy(&handle, bytes.data(), sizeof handle);
  return handle;
}

struct SharedMemory { Memory memory; };

// Orders another process's copies after this one's compute. One side records, and the other relays
// the event onto a stream that it then names in Queue::submit.
struct Fence {
  int device;
  Event event;
  Stream relay;
};

void bind_cuda(py::module_& module) {
  py::class_<SharedMemory>(module, "DeviceMemory")
      .def(py::init([](int device, size_t bytes) {  // An IPC handle names a whole allocation.
        OnDevice on(device);
        return SharedMemory{device_memory(bytes)};
      }))
      .def_static("open", [](int device, const std::string& handle) {
        CUDA_CHECK(cudaSetDevice(device));
        void* memory;
        CUDA_CHECK(cudaIpcOpenMemHandle(&memory, from_bytes<cudaIpcMemHandle_t>(handle), cudaIpcMemLazyEnablePeerAccess));
        return SharedMemory{{memory, [](void* memory) { CUDA_REPORT(cudaIpcCloseMemHandle(memory)); }}};
      })
      .def_property_readonly("address", [](const SharedMemory& self) { return uintptr_t(self.memory.get()); })
      .def("handle", [](const SharedMemory& self) {
        cudaIpcMemHandle_t handle;
        CUDA_CHECK(cudaIpcGetMemHandle(&handle, self.memory.get()));
        return to_bytes(handle);
      });
  py::class_<Fence>(module, "Fence")
      .def(py::init([](int device) {
        OnDevice on(device);
        return Fence{device, new_event(cudaEventInterprocess), nullptr};
      }))
      .def_static("open", [](int device, const std::string& handle) {
        CUDA_CHECK(cudaSetDevice(device));
        cudaEvent_t event;
        CUDA_CHECK(cudaIpcOpenEventHandle(&event, from_bytes<cudaIpcEventHandle_t>(handle)));
        return Fence{device, own(event), new_stream()};
      })
      .def("handle", [](const Fence& self) {
        cudaIpcEventHandle_t handle;
        CUDA_CHECK(cudaIpcGetEventHandle(&handle, self.event.get()));
        return to_bytes(handle);
      })
      .def("record", [](const Fence& self, uintptr_t stream) {
        OnDevice on(self.device);
        CUDA_CHECK(cudaEventRecord(self.event.get(), reinterpret_cast<cudaStream_t>(stream)));
      })
      .def("relay", [](const Fence& self) {
        CUDA_CHECK(cudaStreamWaitEvent(self.relay.get(), self.event.get(), 0));
        return uintptr_t(self.relay.get());
      });
}

}  // namespace
#else
std::unique_ptr<Link> outrider::cuda_link(const Endpoints&, Direction, int, bool) {
  throw std::invalid_argument("this build has no CUDA");
}
#endif

PYBIND11_MODULE(_dma, module) {
  py::class_<Endpoints>(module, "Endpoints")
      .def(py::init([](std::array<int64_t, 3> geometry, uintptr_t cache, int64_t cache_blocks, uintptr_t host, int64_t host_blocks) {
        const auto [planes, block_size, token_bytes] = geometry;
        return Endpoints{{planes, block_size, token_bytes}, reinterpret_cast<char*>(cache), reinterpret_cast<char*>(host),
                         cache_blocks, host_blocks};
      }))
      .def("check", [](const Endpoints& ends, const SegmentRows& rows) { check_segments(ends, segments_of(rows)); });
  py::class_<Queue>(module, "Queue")
      .def(py::init([](const Endpoints& ends, int device, bool use_kernel) {  // device -1 is the CPU
        auto link = [&](Direction way) { return device < 0 ? cpu_link(ends, way) : cuda_link(ends, way, device, use_kernel); };
        return std::make_unique<Queue>(ends, link(kToDevice), link(kToHost));
      }))
      .def("submit",
           [](Queue& queue, int64_t ticket, bool to_host, const SegmentRows& rows, int64_t window_bytes, uintptr_t stream) {
             queue.submit(ticket, to_host ? kToHost : kToDevice, segments_of(rows), window_bytes, stream);
           },
           py::call_guard<py::gil_scoped_release>())
      .def("take_finished",
           [](Queue& queue) {
             py::list finished;
             for (const auto& [ticket, started, seconds] : queue.take_finished()) finished.append(py::make_tuple(ticket, started, seconds));
             return finished;
           })
      .def("fileno", &Queue::doorbell);
#ifdef OUTRIDER_CUDA
  bind_cuda(module);
#else
  module.attr("no_cuda_reason") = OUTRIDER_NO_CUDA_REASON;
#endif
}
