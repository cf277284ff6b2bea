#include <algorithm>

#include "cuda_objects.h"
#include "link.h"
#include "pinned_store.h"

namespace outrider {
namespace {

constexpr int64_t kLongRunBytes = 256 << 10;  // The copy engine reaches full speed at about this size.
constexpr int64_t kStagingBytes = 16 << 20;

class CudaLink : public Link {
 public:
  CudaLink(const Endpoints& ends, Direction direction, int device, bool use_kernel)
      : ends_(ends), to_host_(direction == kToHost), device_(device), store_(PinnedStore::of(ends)) {
    OnDevice on(device);
    stream_ = new_stream();
    done_ = new_event(cudaEventBlockingSync);  // the queue's thread sleeps, and does not spin
    if (use_kernel) {
      staging_bytes_ = std::max(kStagingBytes, ends.geometry.block_bytes());
      on_device_ = device_memory(staging_bytes_);
      on_host_ = pinned_memory(staging_bytes_);
    }
  }

  // After a failed call, earlier work may still be using the buffers.
  ~CudaLink() override { CUDA_REPORT(cudaStreamSynchronize(stream_.get())); }

  std::function<void()> mark(uintptr_t stream) override {
    OnDevice on(device_);
    Event event = new_event();
    CUDA_CHECK(cudaEventRecord(event.get(), reinterpret_cast<cudaStream_t>(stream)));
    return [this, event] {
      CUDA_CHECK(cudaSetDevice(device_));
      CUDA_CHECK(cudaStreamWaitEvent(stream_.get(), event.get(), 0));
    };
  }

  void copy(const std::vector<Run>& window) override {
    const Geometry& geometry = ends_.geometry;
    for (const Run& run : window) {
      const bool whole = run.tokens >= geometry.block_size;
      if (whole && (geometry.bytes(run.tokens) >= kLongRunBytes || !staging_bytes_)) {
        transfer_blocks(run);
      } else if (!staging_bytes_) {
        transfer_part_of_a_block(run);
      } else {
        for (int64_t block = 0; block * geometry.block_size < run.tokens; ++block) {
          stage({run.cache_block + block, run.host_block + block, run.first, std::min(run.tokens, geometry.block_size)});
        }
      }
    }
    finish();
  }

 private:
  cudaMemcpyKind kind() const { return to_host_ ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice; }

  void transfer(char* device, char* host, int64_t bytes) {
    CUDA_CHECK(cudaMemcpyAsync(to_host_ ? host : device, to_host_ ? device : host, bytes, kind(), stream_.get()));
  }

  void transfer_blocks(const Run& run) {
    const int64_t block_bytes = ends_.geometry.block_bytes(), blocks = run.tokens / ends_.geometry.block_size;
    for (int64_t done = 0, count; done < blocks; done += count) {
      const int64_t host_block = run.host_block + done;
      count = std::min(blocks - done, store_->pin(host_block) - host_block);
      transfer(ends_.cache + (run.cache_block + done) * block_bytes, ends_.host + host_block * block_bytes, count * block_bytes);
    }
  }

  void transfer_part_of_a_block(const Segment& segment) {
    const Geometry& geometry = ends_.geometry;
    store_->pin(segment.host_block);
    char* cache = ends_.cache + geometry.offset(segment.cache_block, segment.first, segment.tokens, 0);
    char* host = ends_.host + geometry.offset(segment.host_block, segment.first, segment.tokens, 0);
    const int64_t pitch = geometry.plane_bytes(), width = segment.tokens * geometry.token_bytes;
    CUDA_CHECK(cudaMemcpy2DAsync(to_host_ ? host : cache, pitch, to_host_ ? cache : host, pitch, width, geometry.planes,
                                 kind(), stream_.get()));
  }

  void stage(const Segment& segment) {
    const int64_t bytes = ends_.geometry.bytes(segment.tokens);
    if (in_cache_.count == Gather::kMostRanges || staged_ + bytes > staging_bytes_) finish();
    const int32_t first = segment.first, tokens = segment.tokens, at = staged_;
    in_cache_.ranges[in_cache_.count++] = {int32_t(segment.cache_block), first, tokens, at};
    in_store_.ranges[in_store_.count++] = {int32_t(segment.host_block), first, tokens, at};
    staged_ += bytes;
  }

  // Sends what is staged, and waits for all that was submitted. The staging buffers are then free.
  void finish() {
    char *on_device = static_cast<char*>(on_device_.get()), *on_host = static_cast<char*>(on_host_.get());
    if (staged_ && to_host_) {
      CUDA_CHECK(gather_on_gpu(in_cache_, ends_.cache, on_device, false, stream_.get()));
      transfer(on_device, on_host, staged_);
    } else if (staged_) {
      gather_on_cpu(in_store_, ends_.host, on_host, false);
      transfer(on_device, on_host, staged_);
      CUDA_CHECK(gather_on_gpu(in_cache_, ends_.cache, on_device, true, stream_.get()));
    }
    CUDA_CHECK(cudaEventRecord(done_.get(), stream_.get()));
    CUDA_CHECK(cudaEventSynchronize(done_.get()));
    if (to_host_) gather_on_cpu(in_store_, ends_.host, on_host, true);
    in_cache_.count = in_store_.count = staged_ = 0;
  }

  const Endpoints ends_;
  const bool to_host_;
  const int device_;
  const std::shared_ptr<PinnedStore> store_;
  Stream stream_;
  Event done_;
  Memory on_device_, on_host_;
  int64_t staging_bytes_ = 0, staged_ = 0;
  Gather in_cache_{ends_.geometry, 0, {}}, in_store_{ends_.geometry, 0, {}};
};

}  // namespace

std::unique_ptr<Link> cuda_link(const Endpoints& ends, Direction direction, int device, bool use_kernel) {
  return std::make_unique<CudaLink>(ends, direction, device, use_kernel);
}

}  // namespace outrider
