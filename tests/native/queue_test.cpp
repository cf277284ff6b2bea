// The copy queue on its CUDA link, and the control plane's ring and status row. Built with sanitizers.
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>

#define getpagesize() (64 << 10)                // four blocks, as large as a page of Grace
#define OUTRIDER_SLAB_BYTES (13 * 4 * 8 * 512)  // thirteen blocks, of which twelve fill whole pages
#include "cuda_objects.h"
#include "ipc.h"
#include "queue.h"

using namespace outrider;

#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)

constexpr Geometry kGeometry{4, 8, 512};
constexpr int64_t kBlocks = 200, kBlockBytes = 4 * 8 * 512;

struct Rig {
  std::vector<char> cache = std::vector<char>(kBlocks * kBlockBytes), host = cache;
  Endpoints ends{kGeometry, cache.data(), host.data(), kBlocks, kBlocks};
  Stream compute = new_stream();
  Queue queue;

  explicit Rig(bool kernel) : queue(ends, cuda_link(ends, kToDevice, 0, kernel), cuda_link(ends, kToHost, 0, kernel)) {}
  void submit(Direction way, const std::vector<Segment>& segments, int64_t window) {
    queue.submit(0, way, segments, window, reinterpret_cast<uintptr_t>(compute.get()));
  }
  void wait(size_t copies) {
    for (pollfd bell{queue.doorbell(), POLLIN, 0}; copies; copies -= queue.take_finished().size()) poll(&bell, 1, -1);
  }
};

// A long adjacent run, scattered whole blocks and parts of blocks, among blocks [first, first + count).
std::vector<Segment> random_segments(std::minstd_rand& random, int64_t first, int64_t count) {
  std::vector<int64_t> blocks(count);
  std::iota(blocks.begin(), blocks.end(), first);
  std::shuffle(blocks.begin() + 20, blocks.end(), random);
  std::vector<Segment> segments;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = i < 20 || random() % 2 ? 0 : random() % 8;
    segments.push_back({blocks[i], first + i, start, i < 20 || random() % 2 ? 8 - start : 1});
  }
  return segments;
}

void apply(const std::vector<Segment>& segments, Direction way, std::vector<char>& cache, std::vector<char>& host) {
  for (const Segment& s : segments) {
    for (int64_t plane = 0; plane < 4; ++plane) {
      char* a = &cache[((s.cache_block * 4 + plane) * 8 + s.first) * 512];
      char* b = &host[((s.host_block * 4 + plane) * 8 + s.first) * 512];
      std::memcpy(way == kToHost ? b : a, way == kToHost ? a : b, s.tokens * 512);
    }
  }
}

void copies_follow_compute_both_ways_at_once(bool kernel, int64_t window) {
  std::minstd_rand random(window);
  Rig rig(kernel);
  std::vector<char> cache(rig.cache.size()), host(cache.size());
  for (size_t i = 0; i < cache.size(); i += 61) cache[i] = random(), host[i] = random();
  rig.host = host;
  fake::enqueue(rig.compute.get(), [&rig, cache] {  // a slow forward, which the copies must wait for
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::copy(cache.begin(), cache.end(), rig.cache.begin());
  });
  const auto out = random_segments(random, 0, 160), in = random_segments(random, 160, 40);
  rig.submit(kToHost, out, window);
  rig.submit(kToDevice, in, window);
  rig.wait(2);
  apply(out, kToHost, cache, host);
  apply(in, kToDevice, cache, host);
  REQUIRE(rig.host == host && rig.cache == cache);
  const size_t most_in_flight = fake::take_most_bytes_in_flight();
  REQUIRE(window ? most_in_flight <= size_t(window) : most_in_flight >= 20 * kBlockBytes);
  REQUIRE((fake::take_kernel_launches() > 0) == kernel);
}

void only_the_slabs_in_use_are_pinned() {
  {
    Rig rig(false);
    REQUIRE(fake::pinned_bytes() == 0);
    for (Direction way : {kToHost, kToDevice}) {
      rig.submit(way, {{0, 11, 0, 8}, {1, 12, 0, 8}, {5, kBlocks - 1, 3, 2}}, 0);
      rig.wait(1);
    }
    REQUIRE(fake::pinned_bytes() == (12 + 12 + kBlocks % 12) * kBlockBytes);
  }
  REQUIRE(fake::pinned_bytes() == 0);
}

void every_failed_call_is_reported(bool kernel) {
  for (int call = 1;; ++call) {
    bool reported = false;
    fake::fail_call(call);
    try {
      Rig rig(kernel);
      for (Direction way : {kToHost, kToDevice}) {
        rig.submit(way, {{0, 0, 0, 8}, {2, 1, 3, 2}}, 0);
        rig.wait(1);
      }
    } catch (const std::runtime_error&) {
      reported = true;
    }
    if (fake::failure_pending()) {  // there were fewer calls than that
      REQUIRE(call > 15);
      return fake::fail_call(0);
    }
    REQUIRE(reported);
  }
}

void ring_and_status_row_under_contention() {
  alignas(64) static char memory[sizeof(Ring::Header) + 37];
  static StatusRow row;
  std::string sent(20000, 0), received;
  std::iota(sent.begin(), sent.end(), 0);
  std::thread producer([&] {
    Ring ring(memory, sizeof memory);
    for (size_t at = 0; at < sent.size(); std::this_thread::yield()) {
      at += ring.write(&sent[at], std::min<size_t>(at % 50 + 1, sent.size() - at));
      StatusRow::Values values;
      values.fill(at);
      row.publish(values);
    }
  });
  for (Ring ring(memory, sizeof memory); received.size() < sent.size(); std::this_thread::yield()) {
    bool wake;
    received += ring.read(wake);
    StatusRow::Values values;
    REQUIRE(row.snapshot(values) < 0 || values.front() == values.back());
  }
  producer.join();
  REQUIRE(received == sent);
}

int main(int argc, char**) {
  if (argc > 1) fake::ignore_event_waits();
  for (bool kernel : {true, false}) {
    for (int64_t window : {0, 50000}) copies_follow_compute_both_ways_at_once(kernel, window);
  }
  only_the_slabs_in_use_are_pinned();
  for (bool kernel : {true, false}) every_failed_call_is_reported(kernel);
  ring_and_status_row_under_contention();
}
