# Targets that are tests by building at all.

file(GLOB_RECURSE headers RELATIVE "${PROJECT_SOURCE_DIR}/include" CONFIGURE_DEPENDS
     "${PROJECT_SOURCE_DIR}/include/*.hpp")
list(FILTER headers EXCLUDE REGEX libtorch)
set(libraries stint::stint stint::etcd stint::kubernetes stint::s3 stint::topology_files)
if(STINT_HAS_CUDA)
  list(APPEND libraries stint::nccl)
else()
  list(FILTER headers EXCLUDE REGEX "cuda|nccl")
endif()
if(TARGET stint::mpi)
  list(APPEND libraries stint::mpi)
else()
  list(FILTER headers EXCLUDE REGEX "/mpi")
endif()

# The second has the code inline. It takes ten minutes of processor time, and is built by hand.
add_library(each_header_alone OBJECT EXCLUDE_FROM_ALL)
add_library(each_header_inline OBJECT EXCLUDE_FROM_ALL)
target_compile_definitions(each_header_alone PRIVATE STINT_SEPARATE_COMPILATION)
set(public_headers ${headers})
list(FILTER public_headers EXCLUDE REGEX /detail/)
foreach(header IN LISTS public_headers)
  file(CONFIGURE OUTPUT "${header}.cpp" CONTENT "#include <${header}>\n")
  foreach(target each_header_alone each_header_inline)
    target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp")
  endforeach()
endforeach()

# Each includes every header, so a definition that is not inline fails the link, and parts that are
# otherwise compiled apart cannot clash in `detail` unseen.
list(TRANSFORM headers REPLACE "(.+)" "#include <\\1>\n")
string(CONCAT everything ${headers})
file(CONFIGURE OUTPUT everything.cpp CONTENT "${everything}")
file(CONFIGURE OUTPUT main.cpp CONTENT "${everything}int main() { return stint::launch({}); }\n")
add_executable(two_units EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/everything.cpp"
               "${CMAKE_CURRENT_BINARY_DIR}/main.cpp")

foreach(target each_header_alone each_header_inline two_units)
  target_link_libraries(${target} PRIVATE ${libraries})
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()
foreach(target each_header_alone two_units)
  add_test(NAME build.${target} COMMAND "${CMAKE_COMMAND}" --build "${PROJECT_BINARY_DIR}" -t ${target})
  set_tests_properties(build.${target} PROPERTIES LABELS build RUN_SERIAL ON)
endforeach()
