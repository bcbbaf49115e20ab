cmake_minimum_required(VERSION 3.25)
file(STRINGS include/stint/core/config.hpp release REGEX "release =")
string(REGEX MATCH "[0-9.]+" release "${release}")
project(stint VERSION ${release} LANGUAGES CXX
        DESCRIPTION "Fault-tolerant distributed training for your own framework")

option(STINT_DEVELOPER "Build the command, examples, benchmarks and tests" ${PROJECT_IS_TOP_LEVEL})
set(STINT_COMPONENTS "" CACHE STRING
    "Optional components to require: etcd, kubernetes, mpi, nccl, s3, topology_files")

include(GNUInstallDirs)
include(cmake/stint-targets.cmake)

stint_define_targets("${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src"
                     "${STINT_COMPONENTS}" problem)
if(problem)
  message(FATAL_ERROR "${problem}")
endif()

if(SKBUILD)
  include(cmake/unity.cmake)
  include(cmake/wheel.cmake)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(STINT_DEVELOPER)
  include(cmake/unity.cmake)
  include(cmake/developer.cmake)
  enable_testing()
  add_subdirectory(tools)
  add_subdirectory(examples)
  add_subdirectory(bench)
  if(STINT_PYTHON)
    set(Python_EXECUTABLE "${STINT_PYTHON}")
    add_subdirectory(python)
  endif()
  add_subdirectory(tests)
endif()
