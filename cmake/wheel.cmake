# What `pip install` builds: the command and the Python package. The module for GPUs is included if
# CUDA and NCCL are installed.

set(CMAKE_CXX_STANDARD 20)
set(components etcd kubernetes s3 topology_files)
stint_define_targets("" "${PROJECT_SOURCE_DIR}/src" "${components}" problem)
if(problem)
  message(FATAL_ERROR "${problem}")
endif()
stint_define_targets("" "" nccl problem)
if(problem)
  message(STATUS "Leaving out the module for GPUs: ${problem}")
endif()
find_package(CLI11 2.1 REQUIRED)

stint_compile_as_one(stint_compiled)
add_subdirectory(tools)
add_subdirectory(python)
