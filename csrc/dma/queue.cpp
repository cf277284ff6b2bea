#include "queue.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <chrono>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace outrider {
namespace {

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace

void check_segments(const Endpoints& ends, const std::vector<Segment>& segments) {
  for (const Segment& segment : segments) {
    auto check = [](const char* name, int64_t value, int64_t low, int64_t high) {
      if (value >= low && value <= high) return;
      throw std::invalid_argument(std::string("a segment of the copy has ") + name + " " + std::to_string(value) +
                                  ", outside " + std::to_string(low) + " to " + std::to_string(high));
    };
    check("cache block", segment.cache_block, 0, ends.cache_blocks - 1);
    check("host block", segment.host_block, 0, ends.host_blocks - 1);
    check("first token", segment.first, 0, ends.geometry.block_size - 1);
    check("token count", segment.tokens, 1, ends.geometry.block_size - segment.first);
  }
}

Queue::Queue(const Endpoints& ends, std::unique_ptr<Link> to_device, std::unique_ptr<Link> to_host)
    : ends_(ends), doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (doorbell_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  lanes_[kToDevice].link = std::move(to_device);
  lanes_[kToHost].link = std::move(to_host);
  for (Lane& lane : lanes_) lane.thread = std::thread(&Queue::serve, this, std::ref(lane));
}

Queue::~Queue() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  for (Lane& lane : lanes_) {
    lane.wake.notify_one();
    lane.thread.join();
  }
  close(doorbell_);
}

void Queue::submit(int64_t ticket, Direction direction, std::vector<Segment> segments, int64_t window_bytes,
                   uintptr_t stream) {
  check_segments(ends_, segments);
  Lane& lane = lanes_.at(direction);
  Job job{ticket, window_bytes, std::move(segments), lane.link->mark(stream)};
  std::lock_guard lock(mutex_);
  lane.jobs.push_back(std::move(job));
  lane.wake.notify_one();
}

std::vector<Queue::Finished> Queue::take_finished() {
  std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw std::runtime_error(failure_);
  eventfd_t ignored;
  eventfd_read(doorbell_, &ignored);
  return std::exchange(finished_, {});
}

bool Queue::stopping() {
  std::lock_guard lock(mutex_);
  return stopping_;
}

void Queue::serve(Lane& lane) {
  std::unique_lock lock(mutex_);
  while (true) {
    lane.wake.wait(lock, [&] { return stopping_ || !lane.jobs.empty(); });
    if (stopping_ || !failure_.empty()) return;
    const Job job = std::move(lane.jobs.front());
    lane.jobs.pop_front();
    lock.unlock();
    const double started = now();
    std::string failure;
    try {
      run(*lane.link, job);
    } catch (const std::exception& error) {
      failure = std::string("a KV copy failed: ") + error.what();
    }
    lock.lock();
    if (failure_.empty()) failure_ = failure;
    finished_.push_back({job.ticket, started, now() - started});
    eventfd_write(doorbell_, 1);
  }
}

void Queue::run(Link& link, const Job& job) {
  const Geometry& geometry = ends_.geometry;
  job.wait_for_compute();
  std::vector<Run> window;
  int64_t bytes = 0;
  for (const Segment& segment : job.segments) {
    if (job.window_bytes && bytes && bytes + geometry.bytes(segment.tokens) > job.window_bytes) {
      link.copy(std::exchange(window, {}));
      bytes = 0;
      if (stopping()) return;
    }
    bytes += geometry.bytes(segment.tokens);
    if (!window.empty() && segment.tokens == geometry.block_size && window.back().tokens >= geometry.block_size) {
      Run& last = window.back();
      const int64_t blocks = last.tokens / geometry.block_size;
      if (segment.cache_block == last.cache_block + blocks && segment.host_block == last.host_block + blocks) {
        last.tokens += segment.tokens;
        continue;
      }
    }
    window.push_back(segment);
  }
  link.copy(window);
}

}  // namespace outrider
