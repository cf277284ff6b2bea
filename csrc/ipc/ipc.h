// Lock-free structures in memory that two processes share. Zeroed memory is their empty state.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>

namespace outrider {

static_assert(std::atomic<uint64_t>::is_always_lock_free);

// A stream of bytes from one producer to one consumer.
class Ring {
 public:
  struct Header {
    alignas(64) std::atomic<uint64_t> written;  // by the producer only
    alignas(64) std::atomic<uint64_t> read;     // by the consumer only
    std::atomic<uint64_t> starved;              // the producer is waiting for room
  };

  Ring(char* memory, size_t bytes)
      : header_(reinterpret_cast<Header*>(memory)), data_(memory + sizeof(Header)), capacity_(bytes - sizeof(Header)) {}

  // Writes as much as fits and returns how much. If that is not all, the next `read` asks to wake the producer.
  size_t write(const char* bytes, size_t count) {
    const uint64_t at = header_->written.load(std::memory_order_relaxed);
    // The flag goes up before the last look at `read`, so either this sees the room or the reader sees the flag.
    if (count > capacity_ - (at - header_->read.load())) header_->starved.store(1);
    count = std::min<size_t>(count, capacity_ - (at - header_->read.load()));
    const size_t before_wrap = std::min(count, capacity_ - at % capacity_);
    std::memcpy(data_ + at % capacity_, bytes, before_wrap);
    std::memcpy(data_, bytes + before_wrap, count - before_wrap);
    header_->written.store(at + count, std::memory_order_release);
    return count;
  }

  // Takes all the bytes that have been written. `wake_producer` says whether to ring the producer's doorbell.
  std::string read(bool& wake_producer) {
    const uint64_t at = header_->read.load(std::memory_order_relaxed);
    const size_t count = std::min<size_t>(header_->written.load(std::memory_order_acquire) - at, capacity_);
    const size_t before_wrap = std::min(count, capacity_ - at % capacity_);
    std::string bytes(data_ + at % capacity_, before_wrap);
    bytes.append(data_, count - before_wrap);
    header_->read.store(at + count);
    wake_producer = header_->starved.exchange(0);
    return bytes;
  }

 private:
  Header* header_;
  char* data_;
  size_t capacity_;
};

// A row of a status table: one writer, and readers that never block it (a sequence lock).
struct alignas(64) StatusRow {
  static constexpr int kFields = 7;
  using Values = std::array<int64_t, kFields>;

  std::atomic<uint64_t> sequence;  // odd while a write is under way
  std::atomic<int64_t> fields[kFields];

  void publish(const Values& values) {
    const uint64_t before = sequence.load(std::memory_order_relaxed);
    sequence.store(before + 1, std::memory_order_relaxed);
    for (int i = 0; i < kFields; ++i) fields[i].store(values[i], std::memory_order_release);
    sequence.store(before + 2, std::memory_order_release);
  }

  // How many times the row had been published, or -1 if no whole snapshot could be had: the writer
  // may have died halfway, so a reader must not wait for it.
  int64_t snapshot(Values& values) const {
    for (int attempt = 0; attempt < 1000; ++attempt) {
      const uint64_t before = sequence.load(std::memory_order_acquire);
      for (int i = 0; i < kFields; ++i) values[i] = fields[i].load(std::memory_order_acquire);
      if (before % 2 == 0 && sequence.load(std::memory_order_relaxed) == before) return before / 2;
    }
    return -1;
  }
};

}  // namespace outrider
