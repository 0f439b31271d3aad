cmake_minimum_required(VERSION 3.21)
project(kitchen_cpu LANGUAGES CXX)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The loops are vectorised by hand. -O3 only makes them longer to build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_subdirectory(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native STABLE_ABI NOMINSIZE csrc/bindings.cpp)
target_link_libraries(_native PRIVATE kitchen_kernels)
install(TARGETS _native LIBRARY DESTINATION kitchen_cpu)
