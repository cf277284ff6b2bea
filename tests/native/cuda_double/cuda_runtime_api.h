// A double of the CUDA runtime calls that the copy queue makes. Each stream is a thread that runs its work late.
#pragma once

#include <cstddef>
#include <functional>

enum cudaError_t { cudaSuccess, cudaErrorCudartUnloading, cudaErrorUnknown };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum { cudaHostAllocDefault = 0, cudaHostRegisterPortable = 1, cudaStreamNonBlocking = 1, cudaEventBlockingSync = 1, cudaEventDisableTiming = 2 };
typedef struct FakeStream* cudaStream_t;
typedef struct FakeEvent* cudaEvent_t;

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetDevice(int*);
cudaError_t cudaSetDevice(int);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaFree(void*);
cudaError_t cudaHostAlloc(void**, size_t, unsigned);
cudaError_t cudaFreeHost(void*);
cudaError_t cudaHostRegister(void*, size_t, unsigned);
cudaError_t cudaHostUnregister(void*);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaMemcpy2DAsync(void*, size_t, const void*, size_t, size_t, size_t, cudaMemcpyKind, cudaStream_t);

namespace fake {
void enqueue(cudaStream_t stream, std::function<void()> work);
void ignore_event_waits();
void fail_call(int number);  // that many calls from now, one returns an error; destructors' calls excepted
bool failure_pending();
size_t take_most_bytes_in_flight();  // on any one stream
int take_kernel_launches();
size_t pinned_bytes();
}  // namespace fake
