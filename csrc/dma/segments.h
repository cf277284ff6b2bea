// What a KV copy moves, and the index arithmetic that the CUDA kernel and its CPU twin share.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace outrider {

enum Direction { kToDevice, kToHost };

// A block is [planes][block_size][token_bytes], in the cache and in the host store alike.
// A plane is one head's keys, or values, in one layer.
struct Geometry {
  int64_t planes, block_size, token_bytes;

  HOST_DEVICE int64_t plane_bytes() const { return block_size * token_bytes; }
  HOST_DEVICE int64_t block_bytes() const { return planes * plane_bytes(); }
  HOST_DEVICE int64_t bytes(int64_t tokens) const { return planes * tokens * token_bytes; }

  // Tokens [first, first + tokens) of a block pack as [planes][tokens][token_bytes].
  // Returns the offset, among the blocks, of byte `packed` of that packed form.
  HOST_DEVICE int64_t offset(int64_t block, int64_t first, int64_t tokens, int64_t packed) const {
    const int64_t row = tokens * token_bytes;
    return block * block_bytes() + packed / row * plane_bytes() + first * token_bytes + packed % row;
  }
};

// The same tokens of one cache block and one host block.
struct Segment {
  int64_t cache_block, host_block, first, tokens;
};

// One launch of the copy kernel. Small enough to be its argument, so that no descriptor is uploaded.
struct Gather {
  static constexpr int kMostRanges = 128;
  struct Range {
    int32_t block, first, tokens, packed_at;
  };
  Geometry geometry;
  int count;
  Range ranges[kMostRanges];
};

// The kernel's CPU twin: packs the ranges of `blocks` into `packed`, or unpacks them.
inline void gather_on_cpu(const Gather& gather, char* blocks, char* packed, bool unpack) {
  const Geometry& geometry = gather.geometry;
  for (int i = 0; i < gather.count; ++i) {
    const Gather::Range& range = gather.ranges[i];
    const int64_t row = range.tokens * geometry.token_bytes;
    for (int64_t at = 0; at < geometry.bytes(range.tokens); at += row) {
      char* spread = blocks + geometry.offset(range.block, range.first, range.tokens, at);
      char* dense = packed + range.packed_at + at;
      std::memcpy(unpack ? spread : dense, unpack ? dense : spread, row);
    }
  }
}

}  // namespace outrider
