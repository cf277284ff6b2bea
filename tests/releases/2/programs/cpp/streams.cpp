// Streams each row on a thread of its own, and prints its token ids on a line:
//   streams '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}' '{"prompt": "Hello"}' '{"prompt": "Hi", "seed": 1}'
#include <future>
#include <iostream>
#include <outrider.hpp>

std::vector<int32_t> stream(outrider::Engine& engine, uint64_t id, const std::string& row) {
  engine.submit(id, row);
  std::vector<int32_t> tokens;
  while (true) {
    for (const outrider::Event& event : engine.next_events(id)) {
      if (event.status != OUTRIDER_OK) throw outrider::Error(event.status, event.error);
      tokens.insert(tokens.end(), event.token_ids.begin(), event.token_ids.end());  // event.text is their text
      if (event.last) return tokens;
    }
  }
}

int main(int argc, char** argv) try {
  if (argc < 3) throw outrider::Error(OUTRIDER_INVALID, "usage: streams OPTIONS_JSON ROW_JSON...");
  outrider::Engine engine(argv[1]);
  std::vector<std::future<std::vector<int32_t>>> streams;
  for (int i = 2; i < argc; ++i) streams.push_back(std::async(std::launch::async, stream, std::ref(engine), i, argv[i]));
  for (auto& tokens : streams) {
    for (int32_t token : tokens.get()) std::cout << token << ' ';
    std::cout << '\n';
  }
} catch (const outrider::Error& error) {
  std::cerr << "error " << error.status() << ": " << error.what() << '\n';
  return 1;
}
