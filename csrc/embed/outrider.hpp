// A C++17 wrapper of outrider.h, whose contracts apply. It owns what it returns, and throws outrider::Error.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "outrider.h"

namespace outrider {

class Error : public std::runtime_error {
 public:
  Error(outrider_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  outrider_status status() const noexcept { return status_; }

 private:
  outrider_status status_;
};

struct Event {
  uint64_t request;
  int32_t sample;
  bool last;
  outrider_status status;
  std::vector<int32_t> token_ids;
  std::string text, finish_reason, json, error;
};

// Threads may share one engine.
class Engine {
 public:
  static constexpr std::chrono::milliseconds forever{OUTRIDER_WAIT_FOREVER};

  explicit Engine(const std::string& options_json) {
    if (outrider_abi_version() != OUTRIDER_ABI_VERSION)
      throw Error(OUTRIDER_UNAVAILABLE, "liboutrider has another interface version than this program was built for");
    outrider_engine* engine = nullptr;
    check(outrider_create(options_json.c_str(), &engine));
    engine_.reset(engine);
  }

  void submit(uint64_t id, const std::string& row_json) {
    const outrider_request request{sizeof request, id, row_json.c_str(), nullptr, 0};
    check(outrider_submit(get(), &request));
  }

  void submit_tokens(uint64_t id, const std::vector<int32_t>& prompt, const std::string& sampling_json = "{}") {
    const outrider_request request{sizeof request, id, sampling_json.c_str(), prompt.data(), prompt.size()};
    check(outrider_submit(get(), &request));
  }

  // Empty if the time ran out.
  std::vector<Event> next_events(uint64_t request = OUTRIDER_ANY_REQUEST, std::chrono::milliseconds timeout = forever) {
    std::array<outrider_event, 256> taken;
    taken[0].struct_size = sizeof(outrider_event);
    const auto timeout_ms = static_cast<int32_t>(std::clamp<int64_t>(timeout.count(), forever.count(), INT32_MAX));
    size_t count = 0;
    check(outrider_next_events(get(), request, timeout_ms, taken.data(), taken.size(), &count));
    std::vector<Event> events;
    for (size_t i = 0; i < count; ++i) {
      const outrider_event& e = taken[i];
      events.push_back({e.request, e.sample, e.last != 0, e.status, {e.token_ids, e.token_ids + e.token_count},
                        {e.text, e.text_size}, e.finish_reason, e.json, e.error});
    }
    return events;
  }

  int event_fd() const {
    int fd = -1;
    check(outrider_event_fd(get(), &fd));
    return fd;
  }

  void cancel(uint64_t request) { check(outrider_cancel(get(), request)); }

  std::string stats() const {
    const char* json = nullptr;
    check(outrider_stats(get(), &json));
    return json;
  }

  std::string metrics() const {
    const char* json = nullptr;
    check(outrider_metrics(get(), &json));
    return json;
  }

  outrider_engine* get() const noexcept { return engine_.get(); }

 private:
  struct Destroy {
    void operator()(outrider_engine* engine) const noexcept { outrider_destroy(engine); }
  };

  static void check(outrider_status status) {
    if (status != OUTRIDER_OK) throw Error(status, outrider_last_error());
  }

  std::unique_ptr<outrider_engine, Destroy> engine_;
};

}  // namespace outrider
