cmake_minimum_required(VERSION 3.26)
project(kitchen_cpu LANGUAGES CXX)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# No C++ object leaves the module, so it need not share a runtime with PyTorch.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
# The loops are vectorised by hand. -O3 only makes them longer to build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_subdirectory(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_VERSION)
  set(abi USE_SABI ${SKBUILD_SABI_VERSION})
endif()
python_add_library(_native MODULE WITH_SOABI ${abi} csrc/bindings.cpp)
target_link_libraries(_native PRIVATE kitchen_kernels)
install(TARGETS _native LIBRARY DESTINATION kitchen_cpu)
