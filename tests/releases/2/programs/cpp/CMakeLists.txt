# cmake -S . -B build -Doutrider_DIR="$(python -m runtime.embed)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(streams CXX)

find_package(outrider REQUIRED)
find_package(Threads REQUIRED)

add_executable(streams streams.cpp)
target_compile_features(streams PRIVATE cxx_std_17)
target_link_libraries(streams PRIVATE outrider::outrider Threads::Threads)
