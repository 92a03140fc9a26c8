cmake_minimum_required(VERSION 3.26)
project(opwire_kernels LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS kernels/*.c replay/*.c)
# These are compiled a second time, with `real` as double.
set(IN_BOTH_PRECISIONS fused_ops.c nest.c kernels/layers/columns.c kernels/fused/elementwise.c
    kernels/layers/normalization.c kernels/layers/normalization_backward.c kernels/fused/power.c
    kernels/products/rank_one.c kernels/fused/reduction.c kernels/layers/softmax.c
    kernels/fused/special.c kernels/layers/ctc.c kernels/layers/pooling.c
    kernels/layers/pooling_backward.c kernels/layers/pooling_pixels.c
    kernels/layers/pooling_winners.c kernels/layers/resampling.c)
foreach(name abreast butterflies fourier long_fourier radix scans selection)
  list(APPEND IN_BOTH_PRECISIONS kernels/lanes/${name}.c)
endforeach()

Python_add_library(_detect MODULE WITH_SOABI detect.c)
install(TARGETS _detect DESTINATION opwire_kernels/cpu)

# One module for each instruction set, so that no code runs before the CPU is known to have it.
set(ONLY_INSTRUCTION_SET "" CACHE STRING "For a quick test build: leave out the others")
function(add_instruction_set name)
  if(ONLY_INSTRUCTION_SET AND NOT name STREQUAL ONLY_INSTRUCTION_SET)
    return()
  endif()
  Python_add_library(_${name} MODULE WITH_SOABI module.c fused_ops.c nest.c pool.c ${KERNELS})
  target_compile_definitions(_${name} PRIVATE INSTRUCTION_SET=${name})
  add_library(${name}_float64 OBJECT ${IN_BOTH_PRECISIONS})
  target_compile_definitions(${name}_float64 PRIVATE DOUBLE_PRECISION)
  set_target_properties(${name}_float64 PROPERTIES POSITION_INDEPENDENT_CODE ON)
  foreach(target _${name} ${name}_float64)
    # Kernels ask for each fused multiply-add, so that their rounding is not up to the optimiser.
    target_compile_options(${target} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno -Wall)
    target_include_directories(${target} PRIVATE .)
  endforeach()
  target_link_libraries(_${name} PRIVATE ${name}_float64 Python::NumPy Threads::Threads m)
  install(TARGETS _${name} DESTINATION opwire_kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
