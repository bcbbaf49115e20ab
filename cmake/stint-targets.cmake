# Defines the library's targets in the same way for a source tree and for an installed package:
#   stint::stint     the headers
#   stint::compiled  the same, with the heavy code compiled once in the user's build
#   stint::nccl      adds CUDA and NCCL to either
#   stint::etcd      adds the etcd store and libcurl to either
#   stint::kubernetes  adds the reader of node labels and libcurl to either

macro(_stint_require found name package)
  if(NOT ${found})
    list(APPEND missing "${name} (Debian: ${package})")
  endif()
endmacro()

function(_stint_define_core include_dir source_dir missing_out)
  set(missing "")
  find_package(Threads QUIET GLOBAL)
  find_package(Boost 1.74 QUIET CONFIG GLOBAL)
  find_package(OpenSSL 3.0 QUIET GLOBAL)
  find_package(fmt 9 QUIET GLOBAL)
  find_package(nlohmann_json 3.11 QUIET GLOBAL)
  find_path(STINT_XXHASH_INCLUDE_DIR xxhash.h)
  find_library(STINT_XXHASH_LIBRARY xxhash)
  find_path(STINT_HWLOC_INCLUDE_DIR hwloc.h)
  find_library(STINT_HWLOC_LIBRARY hwloc)
  # Only its header: the library is loaded at run time, where there is one.
  find_path(STINT_VERBS_INCLUDE_DIR infiniband/verbs.h)
  _stint_require(Threads_FOUND "POSIX threads" libc6-dev)
  _stint_require(Boost_FOUND "Boost 1.74 or later" libboost1.81-dev)
  _stint_require(OpenSSL_FOUND "OpenSSL 3" libssl-dev)
  _stint_require(fmt_FOUND "fmt 9 or later" libfmt-dev)
  _stint_require(nlohmann_json_FOUND "nlohmann-json 3.11" nlohmann-json3-dev)
  _stint_require(STINT_XXHASH_INCLUDE_DIR "xxhash.h" libxxhash-dev)
  _stint_require(STINT_XXHASH_LIBRARY "libxxhash" libxxhash-dev)
  _stint_require(STINT_HWLOC_INCLUDE_DIR "hwloc.h" libhwloc-dev)
  _stint_require(STINT_HWLOC_LIBRARY "libhwloc" libhwloc-dev)
  _stint_require(STINT_VERBS_INCLUDE_DIR "infiniband/verbs.h" libibverbs-dev)
  set(${missing_out} "${missing}" PARENT_SCOPE)
  if(missing)
    return()
  endif()

  add_library(stint_headers INTERFACE)
  add_library(stint::stint ALIAS stint_headers)
  target_compile_features(stint_headers INTERFACE cxx_std_20)
  # Only the project's own build wants warnings from these headers.
  if(NOT STINT_DEVELOPER)
    set(system SYSTEM)
  endif()
  target_include_directories(stint_headers ${system} INTERFACE "${include_dir}")
  target_include_directories(stint_headers SYSTEM INTERFACE "${STINT_XXHASH_INCLUDE_DIR}"
                             "${STINT_HWLOC_INCLUDE_DIR}" "${STINT_VERBS_INCLUDE_DIR}")
  target_link_libraries(stint_headers INTERFACE Threads::Threads Boost::headers OpenSSL::SSL
                        fmt::fmt nlohmann_json::nlohmann_json "${STINT_XXHASH_LIBRARY}"
                        "${STINT_HWLOC_LIBRARY}" ${CMAKE_DL_LIBS})

  file(GLOB sources "${source_dir}/*.cpp")
  add_library(stint_compiled STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(stint::compiled ALIAS stint_compiled)
  set_target_properties(stint_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(stint_compiled PUBLIC STINT_SEPARATE_COMPILATION)
  # A flag rather than cuda_std_20, which CMake 3.25.1 does not pass to nvcc.
  target_compile_options(stint_compiled INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  target_link_libraries(stint_compiled PUBLIC stint_headers)
endfunction()

function(_stint_define_nccl missing_out)
  set(missing "")
  find_package(CUDAToolkit 12.2 QUIET GLOBAL)
  set(hints ${NCCL_ROOT} $ENV{NCCL_ROOT} "${CUDAToolkit_BIN_DIR}/..")
  find_path(STINT_NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
  find_library(STINT_NCCL_LIBRARY nccl HINTS ${hints} PATH_SUFFIXES lib lib64)
  if(NOT CUDAToolkit_FOUND)
    list(APPEND missing "the CUDA toolkit 12.2 or later (set CUDAToolkit_ROOT)")
  endif()
  if(NOT STINT_NCCL_INCLUDE_DIR OR NOT STINT_NCCL_LIBRARY)
    list(APPEND missing "NCCL 2.27 or later (set NCCL_ROOT)")
  endif()
  set(${missing_out} "${missing}" PARENT_SCOPE)
  if(missing)
    return()
  endif()

  add_library(stint_nccl INTERFACE)
  add_library(stint::nccl ALIAS stint_nccl)
  target_include_directories(stint_nccl SYSTEM INTERFACE "${STINT_NCCL_INCLUDE_DIR}")
  target_link_libraries(stint_nccl INTERFACE stint_headers CUDA::cudart "${STINT_NCCL_LIBRARY}"
                        ${CMAKE_DL_LIBS})
endfunction()

function(_stint_define_with_curl name source_dir missing_out)
  set(missing "")
  # Older ones can raise SIGPIPE under TLS, and cannot give up on a name lookup.
  find_package(CURL 7.87 QUIET GLOBAL)
  _stint_require(CURL_FOUND "libcurl 7.87 or later" libcurl4-openssl-dev)
  set(${missing_out} "${missing}" PARENT_SCOPE)
  if(missing)
    return()
  endif()

  # A program that does not link stint::compiled has the code inline, and takes none from here.
  add_library(stint_${name} STATIC EXCLUDE_FROM_ALL "${source_dir}/components/${name}.cpp")
  add_library(stint::${name} ALIAS stint_${name})
  set_target_properties(stint_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(stint_${name} PRIVATE STINT_SEPARATE_COMPILATION)
  target_link_libraries(stint_${name} PUBLIC stint_headers CURL::libcurl)
endfunction()

# Sets `problem_out` to what stands in the way of the core or of one of the `components`, if any.
function(stint_define_targets include_dir source_dir components problem_out)
  set(${problem_out} "" PARENT_SCOPE)
  set(missing "")
  set(needy "stint")
  if(NOT TARGET stint_headers)
    _stint_define_core("${include_dir}" "${source_dir}" missing)
  endif()
  foreach(component IN LISTS components)
    if(missing OR TARGET stint::${component})
      continue()
    elseif(component MATCHES "^(etcd|kubernetes)$")
      _stint_define_with_curl(${component} "${source_dir}" missing)
    elseif(component STREQUAL "nccl")
      _stint_define_nccl(missing)
    else()
      set(${problem_out} "stint has no component '${component}'; it has: etcd, kubernetes, nccl"
          PARENT_SCOPE)
      return()
    endif()
    set(needy "stint's ${component} component")
  endforeach()
  if(missing)
    list(JOIN missing ", " missing)
    set(${problem_out} "${needy} needs ${missing}" PARENT_SCOPE)
  endif()
endfunction()
