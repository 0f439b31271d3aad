# The kernels as a static library that needs neither Python nor PyTorch, so that the tests can also
# build it for another architecture.

# They are written with the vector extensions and the inline assembly of GCC and Clang. On Windows,
# GCC does not align the stack for AVX.
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "On Windows kitchen-cpu needs Clang, but the compiler is "
    "${CMAKE_CXX_COMPILER_ID}. Add 'C++ Clang tools for Windows' in the Visual Studio Installer, "
    "and give pip the option --config-settings=cmake.args=-TClangCL.")
endif()

# An sdist carries its own copy of the headers that the backends share.
find_path(KITCHEN_SHARED_HEADERS kitchen/descriptors.h
  PATHS "${CMAKE_CURRENT_LIST_DIR}/../include" "${CMAKE_CURRENT_LIST_DIR}/../../include"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)

add_library(kitchen_settings INTERFACE)
target_compile_features(kitchen_settings INTERFACE cxx_std_20)
target_include_directories(kitchen_settings INTERFACE
  "${CMAKE_CURRENT_LIST_DIR}" "${KITCHEN_SHARED_HEADERS}")
# The bits are a promise, so the compiler may fuse and reorder nothing, whatever CXXFLAGS say.
set(arithmetic -fno-fast-math -ffp-contract=off -fno-math-errno)
if(MSVC)
  # clang-cl ignores those without the prefix.
  list(TRANSFORM arithmetic PREPEND /clang:)
  target_compile_options(kitchen_settings INTERFACE ${arithmetic} /W4)
else()
  target_compile_options(kitchen_settings INTERFACE ${arithmetic} -Wall -Wextra)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC's own AVX-512 headers set these off.
  target_compile_options(kitchen_settings INTERFACE -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

list(LENGTH CMAKE_OSX_ARCHITECTURES architectures)
if(architectures GREATER 1)
  message(FATAL_ERROR "kitchen-cpu is built for one architecture at a time, but "
    "${CMAKE_OSX_ARCHITECTURES} were asked for. Set ARCHFLAGS to '-arch arm64'.")
endif()
# CMAKE_SYSTEM_PROCESSOR may name the machine that builds, so ask the compiler.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" KITCHEN_FOR_X86)
check_cxx_symbol_exists(__aarch64__ "" KITCHEN_FOR_ARM)

set(runtime_sources runtime/dot_unit.cpp runtime/instruction_sets.cpp runtime/memory.cpp
  runtime/openmp.cpp runtime/threads.cpp)
set(instruction_sets generic)
if(KITCHEN_FOR_X86)
  list(APPEND runtime_sources runtime/x86_features.cpp)
  target_compile_definitions(kitchen_settings INTERFACE KITCHEN_X86)
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(KITCHEN_FOR_ARM)
  target_compile_definitions(kitchen_settings INTERFACE KITCHEN_ARM)
  list(APPEND instruction_sets neon)
endif()

add_library(kitchen_kernels STATIC ${runtime_sources})
target_link_libraries(kitchen_kernels PUBLIC kitchen_settings)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)

# The list of kernels is read from their sources, so a new one needs no entry anywhere.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_sources})
set(kernel_pattern "^KITCHEN_KERNEL\\(([a-z0-9_]+)\\)")
set(kernel_list "")
foreach(source IN LISTS kernel_sources)
  file(STRINGS "${source}" definitions REGEX "${kernel_pattern}")
  foreach(definition IN LISTS definitions)
    if(definition MATCHES "${kernel_pattern}")
      string(APPEND kernel_list " X(${CMAKE_MATCH_1})")
    endif()
  endforeach()
endforeach()
file(CONFIGURE OUTPUT kernel_list.h CONTENT "#define KITCHEN_KERNELS(X)${kernel_list}\n")

foreach(isa IN LISTS instruction_sets)
  add_library(kitchen_${isa} OBJECT ${kernel_sources})
  target_link_libraries(kitchen_${isa} PRIVATE kitchen_settings)
  target_include_directories(kitchen_${isa} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
  # -DKITCHEN_OPTIONS_avx2=... gives one set more options.
  target_compile_options(kitchen_${isa} PRIVATE ${${isa}_flags} ${KITCHEN_OPTIONS_${isa}})
  target_compile_definitions(kitchen_${isa} PRIVATE
    KITCHEN_ISA=${isa} KITCHEN_ISA_HEADER="simd/${isa}.h")
  target_sources(kitchen_kernels PRIVATE $<TARGET_OBJECTS:kitchen_${isa}>)
endforeach()
