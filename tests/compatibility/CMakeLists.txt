# What was written against release 0.1. Only this file may change, and system/test_compatibility.py
# holds the others to their checksums.

add_executable(frozen_program program.cpp)
target_link_libraries(frozen_program PRIVATE stint::compiled)

# The files in manual/ use the names that the release's manual and examples show. They cannot follow
# a linter's new checks, so they stay out of the compile commands.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
add_compile_options(-O0)

if(NOT TARGET stint::stint)
  message(FATAL_ERROR "The target stint::stint of release 0.1 is gone")
endif()

add_executable(frozen_incidents manual/incidents.cpp)
target_link_libraries(frozen_incidents PRIVATE stint::compiled)

add_executable(frozen_settings manual/settings.cpp)
target_link_libraries(frozen_settings PRIVATE stint::compiled stint::etcd stint::s3)

# A unit that passes by compiling. Its functions are inline, so no time goes into generating code.
# The further arguments are libraries.
function(add_frozen_unit name)
  add_library(frozen_${name} OBJECT manual/${name}.cpp)
  target_link_libraries(frozen_${name} PRIVATE stint::compiled ${ARGN})
endfunction()

add_frozen_unit(main_header)
add_frozen_unit(other_headers)
add_frozen_unit(etcd stint::etcd)
add_frozen_unit(kubernetes stint::kubernetes)
add_frozen_unit(s3 stint::s3)
add_frozen_unit(topology_files stint::topology_files)

# Asking for the component's own target would hide its loss.
if(TARGET minimal_mpi)
  add_frozen_unit(mpi stint::mpi)
endif()

if(STINT_HAS_CUDA)
  add_frozen_unit(nccl stint::nccl)
  # The doubles' header lets the digest's kernel compile as C++, which is quicker than nvcc.
  target_compile_options(frozen_nccl PRIVATE -include "${PROJECT_SOURCE_DIR}/tests/doubles/kernels.hpp")
endif()

if(TARGET libtorch)
  add_frozen_unit(libtorch libtorch)
  target_precompile_headers(frozen_libtorch REUSE_FROM libtorch_plain)
  if(TARGET libtorch_elastic_cuda)
    target_compile_definitions(frozen_libtorch PRIVATE ON_NCCL)
    target_link_libraries(frozen_libtorch PRIVATE stint::nccl)
  endif()
endif()
