# Settings for the project's own programs. None of them reaches a user's build.

set(STINT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
set(STINT_PYTHON "" CACHE STRING "An interpreter with nanobind, to build the Python package for")
option(STINT_WITH_CUDA "Build the GPU programs if CUDA and NCCL are installed" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

find_program(STINT_CCACHE ccache)
if(STINT_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros
      "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/cmake/with-ccache")
endif()

string(APPEND CMAKE_CXX_FLAGS " -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror")
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # In g++, -Wconversion leaves these out.
  string(APPEND CMAKE_CXX_FLAGS " -Wno-sign-conversion")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Memory for time: g++ collects no garbage below 1 GiB.
  string(APPEND CMAKE_CXX_FLAGS " --param=ggc-min-heapsize=1048576")
endif()
if(STINT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1")
  string(APPEND CMAKE_CXX_FLAGS " -g1 -fsanitize=${STINT_SANITIZE} -fno-sanitize-recover=all")
  # g++ warns that the thread sanitizer cannot follow the fences inside Asio.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    string(APPEND CMAKE_CXX_FLAGS " -Wno-tsan")
  endif()
endif()

set(components etcd kubernetes s3 topology_files)
stint_define_targets("" "${PROJECT_SOURCE_DIR}/src" "${components}" problem)
if(problem)
  message(FATAL_ERROR "${problem}")
endif()
list(TRANSFORM components PREPEND stint_)
set_target_properties(stint_compiled ${components} PROPERTIES
                      CXX_STANDARD 20 CXX_EXTENSIONS OFF EXPORT_COMPILE_COMMANDS ON
                      CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
stint_compile_as_one(stint_compiled)

if(NOT CMAKE_CROSSCOMPILING)
  stint_define_targets("" "" mpi problem)
  if(problem)
    message(STATUS "Leaving out the MPI programs: ${problem}")
  endif()
endif()

if(STINT_WITH_CUDA)
  stint_define_targets("" "" nccl problem)
  _stint_find_cuda()
  include(CheckLanguage)
  check_language(CUDA)
  if(problem OR NOT CMAKE_CUDA_COMPILER)
    message(STATUS "Leaving out the GPU programs, which need nvcc and NCCL")
  else()
    include(cmake/developer-cuda.cmake)
  endif()
endif()

find_package(CLI11 2.1 REQUIRED)
