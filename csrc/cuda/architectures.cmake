# Chooses the CUDA architectures to compile for.

# Turing to Blackwell, with PTX that the driver compiles for later GPUs.
set(DAOD_DEFAULT_CAPABILITIES 7.5 8.0 9.0 10.0+PTX 12.0+PTX)

# Sets `variable` to the compute capabilities in TORCH_CUDA_ARCH_LIST, or else to the local GPUs'.
function(get_requested_capabilities variable)
  string(REGEX MATCHALL "[^ ;,\n]+" capabilities "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT capabilities)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE output RESULT_VARIABLE exit_status ERROR_QUIET)
    if(exit_status EQUAL 0)
      string(REPLACE "\n" ";" capabilities "${output}")
      list(FILTER capabilities INCLUDE REGEX "^[0-9]+\\.[0-9]$")
    endif()
  endif()
  set(${variable} "${capabilities}" PARENT_SCOPE)
endfunction()

# Sets `variable` to the CMake architectures with which `nvcc` covers `capabilities`. A capability
# that it does not support gets the PTX of the newest one below it, or is dropped if there is none.
function(get_supported_architectures variable nvcc capabilities)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE output
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" supported "${output}")
  list(SORT supported COMPARE NATURAL)
  set(ptx_candidates ${supported})
  list(REMOVE_ITEM ptx_candidates 101)  # CUDA 13 renumbered it to 110, which is above 103

  set(architectures)
  foreach(capability IN LISTS capabilities)
    if(NOT capability MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
      message(FATAL_ERROR
              "TORCH_CUDA_ARCH_LIST contains the invalid entry '${capability}'. "
              "Use a value such as \"8.0 9.0+PTX\".")
    endif()
    set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    if(number IN_LIST supported)
      list(APPEND architectures "${number}${CMAKE_MATCH_3}-real")
      if(CMAKE_MATCH_4)
        list(APPEND architectures "${number}${CMAKE_MATCH_3}-virtual")
      endif()
      continue()
    endif()
    set(fallback "")
    foreach(candidate IN LISTS ptx_candidates)
      if(candidate LESS number)
        set(fallback ${candidate})
      endif()
    endforeach()
    if(fallback)
      message(STATUS "${nvcc} does not support sm_${number}: using the PTX of compute_${fallback}")
      list(APPEND architectures "${fallback}-virtual")
    else()
      message(WARNING "${nvcc} no longer supports sm_${number}, so the kernels will not run on "
                      "such a GPU. To build for it, set CUDA_HOME to an older CUDA toolkit.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${variable} "${architectures}" PARENT_SCOPE)
endfunction()

# Sets `variable` to the requested architectures that `nvcc` can build, or else to the default ones.
function(choose_cuda_architectures variable nvcc)
  get_requested_capabilities(capabilities)
  get_supported_architectures(architectures "${nvcc}" "${capabilities}")
  if(NOT architectures)
    get_supported_architectures(architectures "${nvcc}" "${DAOD_DEFAULT_CAPABILITIES}")
  endif()
  set(${variable} "${architectures}" PARENT_SCOPE)
endfunction()
