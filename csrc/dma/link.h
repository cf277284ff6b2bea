// One direction of the path between a cache and the host store.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "segments.h"

namespace outrider {

struct Endpoints {
  Geometry geometry;
  char *cache, *host;
  int64_t cache_blocks, host_blocks;
};

// A run is a segment, or with tokens > block_size, whole blocks that are adjacent on both sides.
using Run = Segment;

class Link {
 public:
  virtual ~Link() = default;
  // On the submitting thread: marks the work now on `stream`. Calling the result, on the
  // queue's thread, makes this link's later copies wait for that work.
  virtual std::function<void()> mark(uintptr_t stream) = 0;
  // Returns once the bytes have arrived.
  virtual void copy(const std::vector<Run>& window) = 0;
};

std::unique_ptr<Link> cpu_link(const Endpoints& ends, Direction direction);
// Without `use_kernel` the link uses only the copy engines. A separate process should not use the kernel, which would
// be time-sliced against the model's.
std::unique_ptr<Link> cuda_link(const Endpoints& ends, Direction direction, int device, bool use_kernel);

}  // namespace outrider
