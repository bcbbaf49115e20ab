find_package(doctest 2.4.9 REQUIRED)
find_program(STINT_PYTEST NAMES pytest-3 pytest REQUIRED)

# Tests spend their time compiling, not running.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

add_library(test_main OBJECT unit/main.cpp)
target_link_libraries(test_main PUBLIC doctest::doctest stint::compiled)
target_include_directories(test_main PUBLIC unit)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

if(CMAKE_CROSSCOMPILING)
  # It takes minutes under an emulator, and quicker cases run the same code.
  set(exclusion "--test-case-exclude=*finite differences")
endif()

function(add_unit_suites program)
  foreach(suite IN LISTS ARGN)
    file(GLOB_RECURSE source unit/${suite}_test.cpp)
    target_sources(${program} PRIVATE ${source})
    add_test(NAME unit.${suite} COMMAND ${program} --test-suite=${suite} ${exclusion})
    set_tests_properties(unit.${suite} PROPERTIES LABELS unit TIMEOUT 1500
                         FAIL_REGULAR_EXPRESSION "test cases: +0 ")
  endforeach()
endfunction()

set(suites binding cache checkpoint comm core data device elastic encryption experts fixed_point gpt
           groups health job keepers launchers loading membership mesh metrics mixture net old_run
           operations overlap own_parts pipeline pipeline_schedule placement quantised
           random_placement reassignment resize_plan sharded_parameters sharding shared_pipe store
           stream_times streams token_formats undo_log wrappers)
add_executable(unit_tests)
target_link_libraries(unit_tests PRIVATE test_main gpt_native)
target_precompile_headers(unit_tests PRIVATE unit/support.hpp)
add_unit_suites(unit_tests ${suites} incidents slow_steps)

add_executable(component_tests)
target_link_libraries(component_tests PRIVATE test_main)
target_compile_options(component_tests PRIVATE -O0)
add_unit_suites(component_tests commands control_group corruption links monitoring moves restoring)
stint_compile_as_one(component_tests)

# Its suite etcd_cluster needs servers, so system/stores/test_etcd.py runs that one.
add_executable(etcd_tests)
target_link_libraries(etcd_tests PRIVATE test_main stint::etcd)
add_unit_suites(etcd_tests etcd http)

add_executable(topology_file_tests)
target_link_libraries(topology_file_tests PRIVATE test_main stint::topology_files)
target_compile_definitions(topology_file_tests PRIVATE
                           STINT_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/topology_files")
add_unit_suites(topology_file_tests hostlist topology_files topology_merge topology_models)
stint_compile_as_one(topology_file_tests)

# system/stores/test_s3.py runs the suites s3_server and s3_instance.
add_executable(s3_tests)
target_link_libraries(s3_tests PRIVATE test_main stint::s3)
add_unit_suites(s3_tests s3)

if(TARGET stint::mpi)
  add_executable(mpi_tests unit/comm/mpi_test.cpp)
  target_include_directories(mpi_tests PRIVATE unit)
  target_link_libraries(mpi_tests PRIVATE doctest::doctest stint::compiled stint::mpi)
endif()

if(TARGET libtorch)
  set(topics generators gradients hyperparameters loss model optimizers tensors)
  list(TRANSFORM topics REPLACE ".+" "unit/libtorch/\\0_test.cpp")
  stint_add_libtorch_program(libtorch_tests "${topics}" test_main)
  stint_compile_as_one(libtorch_tests)
  add_test(NAME unit.libtorch COMMAND libtorch_tests)
  set_tests_properties(unit.libtorch PROPERTIES LABELS unit TIMEOUT 600)
endif()

add_subdirectory(simulation)
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(topology)
endif()

foreach(program callback_trainer healed_job incident_job mesh_job muon_job plain_job
                quantised_job scripted_job sick_job store_client wrapped_store)
  add_executable(${program} programs/${program}.cpp)
  target_link_libraries(${program} PRIVATE example_common)
endforeach()
target_link_libraries(incident_job PRIVATE stint_known_stores)
target_link_libraries(store_client PRIVATE stint_known_stores)

add_subdirectory(compatibility)

add_library(storage_faults MODULE programs/storage_faults.cpp)
target_link_libraries(storage_faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(storage_faults PROPERTIES PREFIX ""
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

add_subdirectory(headers)

# Runs a pytest script. The further arguments are variables for it.
function(stint_add_script label script)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "${label}.\\1" name "${script}")
  add_test(NAME ${name} COMMAND ${STINT_PYTEST} "${script}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 3000
                       ENVIRONMENT "STINT_BUILD_DIR=${PROJECT_BINARY_DIR};${ARGN}"
                       SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped(, [0-9]+ deselected)? in ")
endfunction()

file(GLOB_RECURSE scripts CONFIGURE_DEPENDS system/test_*.py)
list(FILTER scripts EXCLUDE REGEX shakespeare)  # It is run by hand.
foreach(script IN LISTS scripts)
  stint_add_script(system "${script}")
endforeach()

# The longest start first, so that no core idles at the end.
set_tests_properties(system.package system.slurm PROPERTIES COST 1000)

# These import the Python package, so they run under its interpreter.
if(TARGET _host)
  file(GLOB scripts CONFIGURE_DEPENDS python/test_*.py)
  foreach(script IN LISTS scripts)
    block()
      set(STINT_PYTEST "${STINT_PYTHON}" -m pytest)
      stint_add_script(python "${script}" "PYTHONPATH=${PROJECT_BINARY_DIR}/package" OMP_NUM_THREADS=1
                       CUDA_VISIBLE_DEVICES=)
    endblock()
  endforeach()
endif()

# The tests for the edit loop: all unit suites but the slow ones, and a few jobs with faults.
get_property(quick DIRECTORY PROPERTY TESTS)
list(FILTER quick INCLUDE REGEX "^unit|^system.(components|scale|slips|source|tutorial|upgrades)$")
list(FILTER quick EXCLUDE REGEX "libtorch|loading")
set_property(TEST ${quick} APPEND PROPERTY LABELS quick)

if(STINT_HAS_CUDA)
  add_subdirectory(doubles)
  add_subdirectory(gpu)
else()
  foreach(label doubles gpu)
    add_test(NAME ${label}.absent COMMAND "${CMAKE_COMMAND}" -E echo "skipped: built without CUDA")
    set_tests_properties(${label}.absent PROPERTIES LABELS ${label} SKIP_REGULAR_EXPRESSION skipped)
  endforeach()
endif()
