// Owned CUDA objects. Every return code is checked: by an exception, or in a destructor by a message.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "segments.h"

#define CUDA_CHECK(call) ::outrider::check(call, #call)
#define CUDA_REPORT(call) ::outrider::report(call, #call)

namespace outrider {

inline void check(cudaError_t code, const char* call) {
  if (code != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(code));
}

inline void report(cudaError_t code, const char* call) {
  if (code != cudaSuccess && code != cudaErrorCudartUnloading) {  // Unloading is normal at exit.
    std::fprintf(stderr, "outrider: %s: %s\n", call, cudaGetErrorString(code));
  }
}

// Makes a device current for a scope. The caller's thread may be using another.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    CUDA_CHECK(cudaGetDevice(&previous_));
    CUDA_CHECK(cudaSetDevice(device));
  }
  ~OnDevice() { CUDA_REPORT(cudaSetDevice(previous_)); }

 private:
  int previous_;
};

using Stream = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;
using Event = std::shared_ptr<std::remove_pointer_t<cudaEvent_t>>;
using Memory = std::shared_ptr<void>;

// Makes a non-blocking stream. Any other would serialise with the default stream, which the model runs on.
inline Stream new_stream() {
  cudaStream_t stream;
  CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, [](cudaStream_t stream) { CUDA_REPORT(cudaStreamDestroy(stream)); }};
}

inline Event own(cudaEvent_t event) {
  return {event, [](cudaEvent_t event) { CUDA_REPORT(cudaEventDestroy(event)); }};
}

inline Event new_event(unsigned flags = 0) {
  cudaEvent_t event;
  CUDA_CHECK(cudaEventCreateWithFlags(&event, flags | cudaEventDisableTiming));
  return own(event);
}

inline Memory device_memory(size_t bytes) {
  void* memory;
  CUDA_CHECK(cudaMalloc(&memory, bytes));
  return {memory, [](void* memory) { CUDA_REPORT(cudaFree(memory)); }};
}

inline Memory pinned_memory(size_t bytes) {
  void* memory;
  CUDA_CHECK(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return {memory, [](void* memory) { CUDA_REPORT(cudaFreeHost(memory)); }};
}

inline Memory registered_memory(void* memory, size_t bytes) {
  CUDA_CHECK(cudaHostRegister(memory, bytes, cudaHostRegisterPortable));
  return {memory, [](void* memory) { CUDA_REPORT(cudaHostUnregister(memory)); }};
}

// The chunked KV copy kernel, in kv_copy.cu.
cudaError_t gather_on_gpu(const Gather& gather, char* blocks, char* packed, bool unpack, cudaStream_t stream);

}  // namespace outrider
