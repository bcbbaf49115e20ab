add_library(example_common INTERFACE)
target_include_directories(example_common INTERFACE .)
target_link_libraries(example_common INTERFACE stint::compiled)

add_executable(minimal minimal/minimal.cpp)
target_link_libraries(minimal PRIVATE stint::compiled)

if(TARGET stint::mpi)
  add_executable(minimal_mpi minimal/minimal_mpi.cpp)
  target_link_libraries(minimal_mpi PRIVATE stint::compiled stint::mpi)
  target_compile_options(minimal_mpi PRIVATE -O1)
endif()

add_executable(checkpoint_only checkpoint_only/checkpoint_only.cpp)
target_link_libraries(checkpoint_only PRIVATE stint::compiled)
target_compile_options(checkpoint_only PRIVATE -O1)

foreach(program checkpoints_alone own_component)
  add_executable(${program} components/${program}.cpp)
  target_link_libraries(${program} PRIVATE stint::compiled)
  target_compile_options(${program} PRIVATE -O0)
endforeach()

add_executable(pipeline pipeline/pipeline.cpp)
target_link_libraries(pipeline PRIVATE stint::compiled)
target_compile_options(pipeline PRIVATE -O1)

add_subdirectory(libtorch)

find_package(PkgConfig REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET GLOBAL openblas)
option(STINT_NATIVE "Tune the GPT example for this machine's processor" ON)

# Builds the CPU's engine. The further arguments are compiler options.
function(add_cpu_engine name)
  add_library(${name} STATIC gpt/cpu_engine.cpp)
  target_link_libraries(${name} PUBLIC example_common PkgConfig::openblas)
  target_compile_options(${name} PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math
                         -ffp-contract=fast $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed> ${ARGN})
endfunction()

# The GPU kit runs on other machines, so its programs link `gpt`, which suits any processor.
add_cpu_engine(gpt)
if(STINT_NATIVE)
  add_cpu_engine(gpt_native -march=native)
else()
  add_library(gpt_native ALIAS gpt)
endif()

add_library(gpt_settings STATIC gpt/settings.cpp)
target_link_libraries(gpt_settings PUBLIC example_common PRIVATE stint_command_line stint_known_stores)
target_compile_options(gpt_settings PRIVATE -O0)

add_library(gpt_on_cpu OBJECT gpt/main_on_cpu.cpp)
target_link_libraries(gpt_on_cpu PUBLIC gpt_settings stint_known_stores)
target_compile_options(gpt_on_cpu PRIVATE -O1)

foreach(program train_gpt train_moe)
  add_executable(${program} gpt/${program}.cpp)
  target_link_libraries(${program} PRIVATE gpt_on_cpu gpt_native)
endforeach()

if(STINT_HAS_CUDA)
  configure_file(minimal/minimal.cpp minimal.cu COPYONLY)
  add_executable(minimal_cu "${CMAKE_CURRENT_BINARY_DIR}/minimal.cu")
  target_link_libraries(minimal_cu PRIVATE stint::compiled)
  add_executable(minimal_nccl minimal/minimal_nccl.cu)
  target_link_libraries(minimal_nccl PRIVATE stint::compiled stint::nccl)

  add_library(gpt_cuda STATIC gpt/cuda_engine.cu)
  target_link_libraries(gpt_cuda PUBLIC example_common stint::nccl CUDA::cublas)
  # The kernels call constexpr functions, such as bfloat16's conversions.
  target_compile_options(gpt_cuda PRIVATE --expt-relaxed-constexpr)

  stint_add_cuda_program(check_pairs check_pairs/check_pairs.cpp)
  add_library(gpt_on_gpu STATIC gpt/main_on_gpu.cpp)
  target_link_libraries(gpt_on_gpu PUBLIC gpt_settings stint_known_stores gpu_headers)
  target_compile_options(gpt_on_gpu PRIVATE -O1)
  foreach(program train_gpt train_moe)
    stint_add_cuda_program(${program} gpt/${program}.cpp)
    target_link_libraries(${program}_objects PUBLIC gpt_on_gpu)
    target_link_libraries(${program}_cuda PRIVATE gpt_on_gpu gpt_cuda)

    add_executable(${program}_portable gpt/${program}.cpp)
    target_link_libraries(${program}_portable PRIVATE gpt_on_cpu gpt)
  endforeach()
endif()

add_subdirectory(tutorial)
