#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "cuda_objects.h"

namespace {
std::atomic<bool> waits_ignored;
std::atomic<int> calls_to_failure, launches;
std::atomic<size_t> most_in_flight;
std::mutex pins_mutex;
std::map<const char*, size_t> pins;  // each range's start and bytes

bool in_one_pinned_range(const void* memory, size_t bytes) {
  std::lock_guard lock(pins_mutex);
  const char* start = static_cast<const char*>(memory);
  auto range = pins.upper_bound(start);
  return range != pins.begin() && (--range, start + bytes <= range->first + range->second);
}
}  // namespace

#define MAY_FAIL \
  if (calls_to_failure > 0 && --calls_to_failure == 0) return cudaErrorUnknown

struct FakeEvent {
  std::shared_future<void> reached;
};

struct FakeStream {
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> work;  // an empty function ends the thread
  std::atomic<size_t> in_flight{0};
  std::thread thread{[this] {
    std::minstd_rand random(reinterpret_cast<uintptr_t>(this));
    while (true) {
      std::unique_lock lock(mutex);
      wake.wait(lock, [this] { return !work.empty(); });
      const auto next = std::move(work.front());
      work.pop_front();
      lock.unlock();
      if (!next) return;
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
      next();
    }
  }};
};

void fake::enqueue(cudaStream_t stream, std::function<void()> work) {
  std::lock_guard lock(stream->mutex);
  stream->work.push_back(std::move(work));
  stream->wake.notify_one();
}
void fake::ignore_event_waits() { waits_ignored = true; }
void fake::fail_call(int number) { calls_to_failure = number; }
bool fake::failure_pending() { return calls_to_failure > 0; }
size_t fake::take_most_bytes_in_flight() { return most_in_flight.exchange(0); }
int fake::take_kernel_launches() { return launches.exchange(0); }
size_t fake::pinned_bytes() {
  std::lock_guard lock(pins_mutex);
  size_t total = 0;
  for (const auto& [start, bytes] : pins) total += bytes;
  return total;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  MAY_FAIL;
  std::lock_guard lock(pins_mutex);
  return pins.emplace(static_cast<char*>(memory), bytes).second ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaHostUnregister(void* memory) {
  std::lock_guard lock(pins_mutex);
  return pins.erase(static_cast<char*>(memory)) ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  MAY_FAIL;
  std::lock_guard lock(pins_mutex);
  pins.emplace(static_cast<char*>(*memory = std::malloc(bytes)), bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "injected"; }
cudaError_t cudaGetDevice(int* device) { MAY_FAIL; *device = 0; return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaMalloc(void** memory, size_t bytes) { MAY_FAIL; *memory = std::malloc(bytes); return cudaSuccess; }
cudaError_t cudaFree(void* memory) { std::free(memory); return cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { cudaHostUnregister(memory); return cudaFree(memory); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { MAY_FAIL; *stream = new FakeStream; return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { MAY_FAIL; *event = new FakeEvent; return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete event; return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { MAY_FAIL; event->reached.wait(); return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto drained = std::make_shared<std::promise<void>>();
  const auto done = drained->get_future();
  fake::enqueue(stream, [drained] { drained->set_value(); });
  done.wait();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  fake::enqueue(stream, nullptr);
  stream->thread.join();
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  MAY_FAIL;
  auto promise = std::make_shared<std::promise<void>>();
  event->reached = promise->get_future().share();
  fake::enqueue(stream, [promise] { promise->set_value(); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  MAY_FAIL;
  if (!waits_ignored) fake::enqueue(stream, [reached = event->reached] { reached.wait(); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
  MAY_FAIL;
  const void* host = kind == cudaMemcpyDeviceToHost ? to : from;
  if (!in_one_pinned_range(host, (height - 1) * to_pitch + width)) return cudaErrorUnknown;
  const size_t bytes = stream->in_flight += width * height;
  for (size_t most = most_in_flight; most < bytes && !most_in_flight.compare_exchange_weak(most, bytes);) continue;
  fake::enqueue(stream, [=] {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
    }
    stream->in_flight -= width * height;
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, 0, from, 0, bytes, 1, kind, stream);
}

cudaError_t outrider::gather_on_gpu(const Gather& gather, char* blocks, char* packed, bool unpack, cudaStream_t stream) {
  MAY_FAIL;
  ++launches;
  fake::enqueue(stream, [=] { gather_on_cpu(gather, blocks, packed, unpack); });
  return cudaSuccess;
}
