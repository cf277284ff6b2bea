# cmake -S . -B build -Doutrider_DIR="$(python -m runtime.embed)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(streams CXX)

find_package(outrider REQUIRED)
find_package(Threads REQUIRED)

foreach(example streams priorities)
  add_executable(${example} ${example}.cpp)
  target_compile_features(${example} PRIVATE cxx_std_17)
  target_link_libraries(${example} PRIVATE outrider::outrider Threads::Threads)
endforeach()
