# The native part of the Python package: one module for each backend, from the same source.

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(package "${PROJECT_BINARY_DIR}/package/stint")

function(stint_add_python_module name)
  nanobind_add_module(${name} NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN stint${name} src/module.cpp)
  target_link_libraries(${name} PRIVATE stint::compiled stint_known_stores ${ARGN})
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  # The library's symbols stay out of the process, which has other versions of what they use.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
  install(TARGETS ${name} DESTINATION stint COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

stint_add_python_module(_host)
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
if(TARGET stint::nccl)
  stint_add_python_module(_nccl stint::nccl)
  target_compile_definitions(_nccl PRIVATE ON_NCCL)
endif()

if(SKBUILD)
  install(TARGETS stint_tool DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
else()
  # With build/package on PYTHONPATH, the package runs from the tree.
  file(GLOB sources CONFIGURE_DEPENDS stint/*.py)
  file(MAKE_DIRECTORY "${package}")
  foreach(source IN LISTS sources)
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
  endforeach()
endif()
