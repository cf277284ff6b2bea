#include "link.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace outrider {
namespace {

constexpr int64_t kUncachedBytes = 16 << 10;

// Writes past the caches, which saves reading each line first and leaves them to the model.
// memcpy does that only for one long run, and cannot know that these pieces add up to one.
void copy_uncached(char* to, const char* from, int64_t bytes) {
  int64_t at = 0;
#ifdef __SSE2__
  if (reinterpret_cast<uintptr_t>(to) % 64 == 0) {
    for (; at + 64 <= bytes; at += 64) {
      __builtin_prefetch(from + at + 1024);
      for (int64_t i = at; i < at + 64; i += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

class CpuLink : public Link {
 public:
  CpuLink(const Endpoints& ends, Direction direction) : ends_(ends), to_host_(direction == kToHost) {}

  // A CPU's forward has returned before anything is submitted.
  std::function<void()> mark(uintptr_t) override { return [] {}; }

  void copy(const std::vector<Run>& window) override {
    const Geometry& geometry = ends_.geometry;
    for (const Run& run : window) {
      const int64_t bytes = geometry.bytes(run.tokens);
      const int64_t piece = run.tokens >= geometry.block_size ? bytes : run.tokens * geometry.token_bytes;
      for (int64_t at = 0; at < bytes; at += piece) {
        char* cache = ends_.cache + geometry.offset(run.cache_block, run.first, run.tokens, at);
        char* host = ends_.host + geometry.offset(run.host_block, run.first, run.tokens, at);
        char *to = to_host_ ? host : cache, *from = to_host_ ? cache : host;
        if (piece >= kUncachedBytes) copy_uncached(to, from, piece);
        else std::memcpy(to, from, piece);
      }
    }
  }

 private:
  const Endpoints ends_;
  const bool to_host_;
};

}  // namespace

std::unique_ptr<Link> cpu_link(const Endpoints& ends, Direction direction) {
  return std::make_unique<CpuLink>(ends, direction);
}

}  // namespace outrider
