// Pins a host store for the copy engines a slab at a time, as copies first reach it.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "cuda_objects.h"
#include "link.h"

namespace outrider {

#ifndef OUTRIDER_SLAB_BYTES
#define OUTRIDER_SLAB_BYTES (32 << 20)
#endif

class PinnedStore {
 public:
  // A page is registered once in a process, so all its links to one store share this.
  static std::shared_ptr<PinnedStore> of(const Endpoints& ends) {
    static std::mutex mutex;
    static std::map<char*, std::weak_ptr<PinnedStore>> stores;
    std::lock_guard lock(mutex);
    auto store = stores[ends.host].lock();
    if (!store) stores[ends.host] = store = std::make_shared<PinnedStore>(ends);
    return store;
  }

  explicit PinnedStore(const Endpoints& ends) : ends_(ends) {
    const int64_t block_bytes = ends.geometry.block_bytes();
    const int64_t page_bytes = getpagesize();  // 4 KB on x86, and usually 64 KB on Grace
    const int64_t blocks_to_a_page_edge = page_bytes / std::gcd(block_bytes, page_bytes);
    slab_blocks_ = blocks_to_a_page_edge * std::max<int64_t>(1, OUTRIDER_SLAB_BYTES / (blocks_to_a_page_edge * block_bytes));
  }

  // Pins the slab of `block`, and returns where that slab ends. One CUDA copy cannot span two slabs.
  int64_t pin(int64_t block) {
    const int64_t first = block - block % slab_blocks_, end = std::min(first + slab_blocks_, ends_.host_blocks);
    std::lock_guard lock(mutex_);
    if (Memory& slab = slabs_[first]; !slab) {
      const int64_t block_bytes = ends_.geometry.block_bytes();
      slab = registered_memory(ends_.host + first * block_bytes, (end - first) * block_bytes);
    }
    return end;
  }

 private:
  const Endpoints ends_;
  int64_t slab_blocks_;
  std::mutex mutex_;
  std::map<int64_t, Memory> slabs_;  // by first block
};

}  // namespace outrider
