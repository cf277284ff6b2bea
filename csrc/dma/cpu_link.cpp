#include "link.h"

namespace outrider {
namespace {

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
        std::memcpy(to_host_ ? host : cache, to_host_ ? cache : host, piece);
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
