# Builds daod._C with the CPU kernels and, if nvcc is found, libdaod_cuda.
# docs/kernels.md lists the environment variables.
cmake_minimum_required(VERSION 3.25)
project(daod LANGUAGES CXX)

set(DAOD_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/daod" CACHE PATH "Output directory of the libraries")
set(DAOD_CUDA "$ENV{DAOD_CUDA}" CACHE STRING "1 requires the CUDA kernels, 0 disables them")
option(DAOD_STRICT "Treat warnings and register spills as errors" $ENV{DAOD_STRICT})

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${DAOD_STRICT})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${DAOD_OUTPUT_DIR}")
set(CMAKE_SKIP_RPATH ON)  # torch is imported first and may differ from the build-time torch

# ---- torch's stable ABI. find_package(Torch) would require a full toolkit for a CUDA torch. ----

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)

function(run_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${output}" PARENT_SCOPE)
endfunction()

run_python(TORCH_DIR
  "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)")
run_python(TORCH_VERSION "from importlib.metadata import version; print(version('torch'))")
run_python(PYBIND11_INCLUDE "import pybind11; print(pybind11.get_include())")
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "daod needs torch 2.11 or newer, not ${TORCH_VERSION}.")
endif()

add_library(daod_headers INTERFACE)
target_include_directories(daod_headers INTERFACE csrc)
target_include_directories(daod_headers SYSTEM INTERFACE "${TORCH_DIR}/include")
target_compile_definitions(daod_headers INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
# Disable FMA contraction, which would change the last bit of an IoU.
target_compile_options(daod_headers INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
target_link_directories(daod_headers INTERFACE "${TORCH_DIR}/lib")
target_link_libraries(daod_headers INTERFACE torch_cpu)

file(GLOB OP_SOURCES CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
set_source_files_properties(csrc/cpu/conv_winograd.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)
set(BACKEND_SOURCE "${PROJECT_SOURCE_DIR}/csrc/common/backend.cpp")

add_library(daod_ops OBJECT ${OP_SOURCES})
target_link_libraries(daod_ops PUBLIC daod_headers)

# ---- CUDA ----

include(csrc/cuda/architectures.cmake)
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(DAOD_CUDA STREQUAL "0")
  set(cuda_disabled_reason "DAOD_CUDA is 0")
elseif(NOT CMAKE_CUDA_COMPILER)
  set(cuda_disabled_reason "there is no nvcc on PATH or under CUDA_HOME")
elseif(NOT EXISTS "${TORCH_DIR}/lib/libtorch_cuda.so")
  set(cuda_disabled_reason "torch ${TORCH_VERSION} has no CUDA support")
endif()

if(cuda_disabled_reason AND DAOD_CUDA)
  message(FATAL_ERROR "The CUDA kernels are required, but ${cuda_disabled_reason}.")
elseif(cuda_disabled_reason)
  message(STATUS "Building for the CPU only: ${cuda_disabled_reason}")
else()
  choose_cuda_architectures(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_COMPILER}")
  enable_language(CUDA)
  set(cuda_version "${CMAKE_CUDA_COMPILER_VERSION}")
  string(REGEX REPLACE "([0-9af]+)-real" "sm_\\1" cuda_architectures "${CMAKE_CUDA_ARCHITECTURES}")
  string(REGEX REPLACE "([0-9af]+)-virtual" "compute_\\1" cuda_architectures "${cuda_architectures}")
  list(JOIN cuda_architectures " " cuda_architectures)
  message(STATUS "Building the CUDA kernels for ${cuda_architectures}")

  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # With the static runtime, nvcc's CUDA version may differ from torch's.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

  add_library(daod_cuda_kernels OBJECT ${CUDA_SOURCES})
  target_compile_definitions(daod_cuda_kernels PUBLIC DAOD_BACKEND=cuda USE_CUDA)
  target_link_libraries(daod_cuda_kernels PUBLIC daod_headers)
  if(DAOD_STRICT)
    target_compile_options(daod_cuda_kernels PRIVATE -Xptxas=--warn-on-spills,--warning-as-error)
  endif()
  add_library(daod_cuda MODULE csrc/cuda/library.cpp "${BACKEND_SOURCE}")
  target_link_libraries(daod_cuda PRIVATE daod_cuda_kernels daod_ops torch_cuda)
endif()

# ---- CPU: one source, compiled for each instruction set. module.cpp chooses at run time. ----

function(add_cpu_kernels name vector_bytes)
  add_library(daod_${name} OBJECT ${CPU_SOURCES} "${BACKEND_SOURCE}")
  target_link_libraries(daod_${name} PRIVATE daod_headers)
  target_compile_definitions(daod_${name} PRIVATE
    DAOD_BACKEND=${name} DAOD_VECTOR_BYTES=${vector_bytes})
  target_compile_options(daod_${name} PRIVATE ${ARGN})
endfunction()

Python_add_library(_C MODULE WITH_SOABI csrc/module.cpp)
target_include_directories(_C SYSTEM PRIVATE "${PYBIND11_INCLUDE}")
target_compile_definitions(_C PRIVATE
  DAOD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  DAOD_TORCH_VERSION="${TORCH_VERSION}"
  DAOD_CUDA_VERSION="${cuda_version}"
  DAOD_CUDA_ARCHITECTURES="${cuda_architectures}")

# Link the baseline instruction set first: the linker keeps the first instantiation of a shared
# library template, and that copy must run on every CPU.
add_cpu_kernels(baseline 16)
target_link_libraries(_C PRIVATE daod_ops daod_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 32 ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_kernels(avx512 64 ${avx512})
  add_cpu_kernels(avx512bf16 64 ${avx512} -mavx512bf16 -mavx512vnni)
  target_link_libraries(_C PRIVATE daod_avx2 daod_avx512 daod_avx512bf16)
endif()

# The emulator's targets are defined here to reuse daod_ops. An sdist does not contain tests/.
if(EXISTS "${PROJECT_SOURCE_DIR}/tests/emulator")
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
endif()
