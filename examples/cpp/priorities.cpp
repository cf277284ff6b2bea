// An urgent request passes a queue of batch work, which is then cancelled. It prints the live figures on the way:
//   priorities '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_num_seqs": 4}'
#include <iostream>
#include <outrider.hpp>

constexpr uint64_t kBatchRequests = 32, kUrgent = 100;

// A real host would read the figures with its JSON library.
std::string gauge(const outrider::Engine& engine, const std::string& name) {
  const std::string figures = engine.metrics(), key = "\"value\": ";
  const size_t value = figures.find(key, figures.find("outrider_" + name)) + key.size();
  return figures.substr(value, figures.find('}', value) - value);
}

void show_queue(const outrider::Engine& engine) {
  std::cout << gauge(engine, "num_requests_running") << " running, " << gauge(engine, "num_requests_waiting")
            << " waiting\n";
}

// Takes a request's events up to its last, and returns why it ended.
std::string read(outrider::Engine& engine, uint64_t id, std::string& text) {
  while (true) {
    for (const outrider::Event& event : engine.next_events(id)) {
      if (event.status != OUTRIDER_OK) throw outrider::Error(event.status, event.error);
      text += event.text;
      if (event.last) return event.finish_reason;
    }
  }
}

int main(int argc, char** argv) try {
  if (argc != 2) throw outrider::Error(OUTRIDER_INVALID, "usage: priorities OPTIONS_JSON");
  outrider::Engine engine(argv[1]);
  for (uint64_t id = 1; id <= kBatchRequests; ++id)
    engine.submit(id, R"({"prompt": "Once upon a time", "max_tokens": 400, "ignore_eos": true, "priority": 1})");

  // A lower priority goes first. Past its deadline, in seconds, a request ends with what it has.
  engine.submit(kUrgent, R"({"prompt": "The capital of France is", "max_tokens": 8, "priority": 0, "deadline": 30})");
  std::string answer;
  const std::string reason = read(engine, kUrgent, answer);
  std::cout << "the urgent request ended with " << reason << ":" << answer << '\n';
  show_queue(engine);

  // A cancelled request still has a last event, which frees its id.
  for (uint64_t id = 1; id <= kBatchRequests; ++id) engine.cancel(id);
  int cancelled = 0;
  for (uint64_t id = 1; id <= kBatchRequests; ++id) {
    std::string text;
    cancelled += read(engine, id, text) == "abort";
  }
  std::cout << cancelled << " were cancelled\n";
  show_queue(engine);
} catch (const outrider::Error& error) {
  std::cerr << "error " << error.status() << ": " << error.what() << '\n';
  return 1;
}
