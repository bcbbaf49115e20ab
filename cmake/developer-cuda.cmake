# Settings for the project's own GPU programs.

set(STINT_HAS_CUDA ON)

# Hopper, GB200 and GB300, as far as the toolkit knows them.
set(architectures 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
  set(architectures 90-real 100-real 103)
elseif(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  set(architectures 90-real 100)
endif()
set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
enable_language(CUDA)
string(APPEND CMAKE_CUDA_FLAGS " --Werror=all-warnings -Xcompiler=-Wall,-Werror")

add_library(gpu_headers INTERFACE)
target_include_directories(gpu_headers SYSTEM INTERFACE
                           ${CUDAToolkit_INCLUDE_DIRS} "${STINT_NCCL_INCLUDE_DIR}")
target_link_libraries(gpu_headers INTERFACE ${CMAKE_DL_LIBS})

# Builds NAME_cuda from C++ sources. They are compiled into NAME_objects, which the tests link again.
function(stint_add_cuda_program name)
  add_library(${name}_objects OBJECT ${ARGN})
  target_link_libraries(${name}_objects PUBLIC example_common gpu_headers)
  target_compile_definitions(${name}_objects PRIVATE ON_NCCL)
  target_compile_options(${name}_objects PRIVATE -O1)
  add_executable(${name}_cuda)
  target_link_libraries(${name}_cuda PRIVATE ${name}_objects stint::nccl)
endfunction()
