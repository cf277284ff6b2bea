// The copy queue: a thread and a link for each direction, so neither waits behind the other.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "link.h"

namespace outrider {

// Throws std::invalid_argument unless every segment lies inside both sides.
void check_segments(const Endpoints& ends, const std::vector<Segment>& segments);

class Queue {
 public:
  struct Finished {
    int64_t ticket;
    double started, seconds;  // on the monotonic clock
  };

  Queue(const Endpoints& ends, std::unique_ptr<Link> to_device, std::unique_ptr<Link> to_host);
  // Waits for the windows in flight, and drops the rest.
  ~Queue();

  // The copy runs after the work now on `stream`, and after earlier copies in its direction.
  // At most `window_bytes` (or one block) are with the device at a time; 0 is no bound.
  void submit(int64_t ticket, Direction direction, std::vector<Segment> segments, int64_t window_bytes, uintptr_t stream);
  // The copies finished since the last call. Throws once any has failed.
  std::vector<Finished> take_finished();
  // Readable when take_finished has news.
  int doorbell() const { return doorbell_; }

 private:
  struct Job {
    int64_t ticket, window_bytes;
    std::vector<Segment> segments;
    std::function<void()> wait_for_compute;
  };
  struct Lane {
    std::unique_ptr<Link> link;
    std::deque<Job> jobs;
    std::condition_variable wake;
    std::thread thread;
  };

  void serve(Lane& lane);
  void run(Link& link, const Job& job);
  bool stopping();

  const Endpoints ends_;
  const int doorbell_;
  std::mutex mutex_;  // guards the lanes' jobs and all below
  std::array<Lane, 2> lanes_;
  std::vector<Finished> finished_;
  std::string failure_;
  bool stopping_ = false;
};

}  // namespace outrider
