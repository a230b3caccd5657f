# Test libraries that replace the CPU kernels, so that tests/ops runs against other backends.

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
set(address -fsanitize=address,alignment,bounds,shift -fno-sanitize-recover=all)
set(thread -fsanitize=thread)

# Every test library uses the backend namespace `cuda`, so that they can share these objects.
add_library(emulator OBJECT scheduler.cpp)
target_include_directories(emulator PUBLIC include)
target_compile_definitions(emulator PUBLIC DAOD_BACKEND=cuda)
target_compile_options(emulator PUBLIC -Wno-unknown-pragmas -Wno-psabi -fno-strict-aliasing)
target_link_libraries(emulator PUBLIC daod_headers)

add_library(emulated_backend OBJECT library.cpp "${BACKEND_SOURCE}")
target_link_libraries(emulated_backend PRIVATE emulator)

# add_test_library(NAME SANITIZER SOURCE...)
function(add_test_library name sanitizer)
  add_library(${name} MODULE ${ARGN})
  target_compile_options(${name} PRIVATE ${${sanitizer}})
  target_link_options(${name} PRIVATE ${${sanitizer}})
  target_link_libraries(${name} PRIVATE emulator daod_ops)
endfunction()

# The CUDA kernels, each compiled once for each sanitizer.
set_source_files_properties(${CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
foreach(sanitizer address thread)
  set(${sanitizer}_objects "$<TARGET_OBJECTS:emulated_backend>")
  foreach(source IN LISTS CUDA_SOURCES)
    cmake_path(GET source STEM stem)
    add_library(${stem}_${sanitizer} OBJECT "${source}")
    target_compile_options(${stem}_${sanitizer} PRIVATE ${${sanitizer}})
    target_link_libraries(${stem}_${sanitizer} PRIVATE emulator)
    list(APPEND ${sanitizer}_objects "$<TARGET_OBJECTS:${stem}_${sanitizer}>")
  endforeach()
  add_test_library(cuda_${sanitizer} ${sanitizer} ${${sanitizer}_objects})
endforeach()

# Mutants: the same, with one file modified. test_emulated.py writes mutants/NAME/SANITIZER/FILE.cu.
file(GLOB mutants "${CMAKE_CURRENT_BINARY_DIR}/mutants/*/*/*.cu")
foreach(source IN LISTS mutants)
  string(REGEX MATCH "([^/]+)/([^/]+)/([^/]+)\\.cu$" _ "${source}")
  set(name ${CMAKE_MATCH_1})
  set(sanitizer ${CMAKE_MATCH_2})
  set(objects ${${sanitizer}_objects})
  list(REMOVE_ITEM objects "$<TARGET_OBJECTS:${CMAKE_MATCH_3}_${sanitizer}>")
  set_source_files_properties("${source}" PROPERTIES LANGUAGE CXX)
  add_test_library(${name} ${sanitizer} "${source}" ${objects})
endforeach()

# The CPU kernels with 64-byte vectors, as for AVX-512, compiled to baseline instructions.
add_test_library(cpu_wide address library.cpp "${BACKEND_SOURCE}" ${CPU_SOURCES})
target_compile_definitions(cpu_wide PRIVATE DAOD_VECTOR_BYTES=64)
