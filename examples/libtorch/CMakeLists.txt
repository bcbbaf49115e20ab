# LibTorch's archive or PyTorch's wheel. Its own CMake package would insist on enabling CUDA.
find_library(LIBTORCH_CPU torch_cpu HINTS ${LIBTORCH_ROOT} PATH_SUFFIXES lib)
if(NOT LIBTORCH_CPU OR CMAKE_CROSSCOMPILING OR STINT_SANITIZE)
  message(STATUS "Leaving out the LibTorch example, which needs LIBTORCH_ROOT")
  return()
endif()
cmake_path(GET LIBTORCH_CPU PARENT_PATH libraries)
cmake_path(GET libraries PARENT_PATH root)

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${root}/include"
                           "${root}/include/torch/csrc/api/include")
target_include_directories(libtorch INTERFACE .)
target_link_libraries(libtorch INTERFACE stint::compiled "${LIBTORCH_CPU}" "${libraries}/libc10.so")
target_compile_options(libtorch INTERFACE -O0)

add_executable(libtorch_plain plain.cpp)
target_link_libraries(libtorch_plain PRIVATE libtorch)
target_precompile_headers(libtorch_plain PRIVATE <torch/nn.h> <torch/optim.h>)

function(stint_add_libtorch_program name source)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE libtorch ${ARGN})
  target_precompile_headers(${name} REUSE_FROM libtorch_plain)
endfunction()

stint_add_libtorch_program(libtorch_elastic elastic.cpp)

if(STINT_HAS_CUDA AND EXISTS "${libraries}/libtorch_cuda.so")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS elastic.cpp)
  file(READ elastic.cpp text)
  string(REPLACE "stint::host" "stint::nccl" text "${text}")
  string(REPLACE "libtorch.hpp" "libtorch_cuda.hpp" text "${text}")
  file(CONFIGURE OUTPUT elastic_cuda.cpp CONTENT "${text}" @ONLY)
  # Its kernels register themselves, so the linker sees no use for it.
  stint_add_libtorch_program(libtorch_elastic_cuda "${CMAKE_CURRENT_BINARY_DIR}/elastic_cuda.cpp"
    -Wl,--push-state,--no-as-needed "${libraries}/libtorch_cuda.so" -Wl,--pop-state
    "${libraries}/libc10_cuda.so" stint::nccl)
  # The wheel needs the NCCL that comes with it, which may be newer than the system's.
  set_property(TARGET libtorch_elastic_cuda PROPERTY BUILD_RPATH "${root}/../nvidia/nccl/lib")
  target_link_options(libtorch_elastic_cuda PRIVATE -Wl,--allow-shlib-undefined)
endif()
