cmake_minimum_required(VERSION 3.21)
project(kitchen_replay LANGUAGES CXX)

add_subdirectory(../../../kitchen-cpu/csrc kernels)
find_package(Threads REQUIRED)
add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE kitchen_kernels Threads::Threads -static)
