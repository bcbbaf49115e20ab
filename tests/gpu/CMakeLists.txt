# Each program here is linked twice: NAME_cuda with NVIDIA's libraries, NAME_doubles with the doubles.

# Compiles a .cu file as C++, for the doubles' streams.
function(add_kernels_for_doubles target source)
  set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp")
  file(CONFIGURE OUTPUT "${wrapper}" CONTENT
       "#include \"doubles/kernels.hpp\"\n#include \"${source}\"  // NOLINT\n")
  add_library(${target} OBJECT "${wrapper}")
  target_include_directories(${target} PRIVATE ..)
  target_link_libraries(${target} PUBLIC example_common gpu_doubles)
endfunction()

add_kernels_for_doubles(gpt_on_doubles "${PROJECT_SOURCE_DIR}/examples/gpt/cuda_engine.cu")
target_compile_options(gpt_on_doubles PRIVATE -O2)
add_kernels_for_doubles(digest_on_doubles "${CMAKE_CURRENT_SOURCE_DIR}/digest.cu")
add_kernels_for_doubles(parallel_on_doubles "${CMAKE_CURRENT_SOURCE_DIR}/parallel/kernels.cu")
add_kernels_for_doubles(spin_on_doubles "${CMAKE_CURRENT_SOURCE_DIR}/spin.cu")

set(minimal "${PROJECT_SOURCE_DIR}/examples/minimal/minimal_nccl.cu")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${minimal}")
file(READ "${minimal}" text)
string(REGEX REPLACE "([a-z_]+)<<<([^>]+)>>>" "doubles::configured(\\1, \\2)" text "${text}")
file(CONFIGURE OUTPUT minimal_nccl.cu CONTENT "${text}" @ONLY)
add_kernels_for_doubles(minimal_objects "${CMAKE_CURRENT_BINARY_DIR}/minimal_nccl.cu")

stint_add_cuda_program(callback_trainer ../programs/callback_trainer.cpp)
stint_add_cuda_program(healed_job ../programs/healed_job.cpp)
stint_add_cuda_program(muon_job ../programs/muon_job.cpp)
stint_add_cuda_program(scripted_job ../programs/scripted_job.cpp)
stint_add_cuda_program(framework_job framework_job.cpp)
target_include_directories(framework_job_objects PRIVATE ..)
stint_add_cuda_program(gpu_tests ../unit/checkpoint_test.cpp ../unit/loading_test.cpp
                       kernels_test.cpp nccl_test.cpp nccl_abort_test.cpp nccl_native_test.cpp
                       nccl_order_test.cpp processes.cpp ../unit/parallel/experts_test.cpp
                       ../unit/parallel/pipeline_test.cpp)
target_include_directories(gpu_tests_objects PUBLIC ..)
target_link_libraries(gpu_tests_objects PUBLIC test_main gpt)
target_precompile_headers(gpu_tests_objects PRIVATE ../unit/support.hpp)
target_sources(gpu_tests_cuda PRIVATE digest.cu spin.cu parallel/kernels.cu)
set_source_files_properties(parallel/kernels.cu PROPERTIES COMPILE_OPTIONS --expt-relaxed-constexpr)
target_link_libraries(gpu_tests_cuda PRIVATE test_main gpt_cuda)

foreach(name callback_trainer check_pairs framework_job gpu_bench gpu_tests healed_job minimal
             paced_job muon_job scripted_job train_gpt train_moe)
  add_executable(${name}_doubles)
  target_link_libraries(${name}_doubles PRIVATE ${name}_objects gpu_doubles)
endforeach()
target_link_libraries(train_gpt_doubles PRIVATE gpt_on_gpu gpt_on_doubles)
target_link_libraries(train_moe_doubles PRIVATE gpt_on_gpu gpt_on_doubles)
target_sources(gpu_tests_doubles PRIVATE nccl_faults_test.cpp nccl_settings_test.cpp
               nccl/groups_test.cpp strictness_test.cpp)
target_link_libraries(gpu_tests_doubles PRIVATE test_main digest_on_doubles gpt_on_doubles
                      parallel_on_doubles spin_on_doubles)

# A suite is a process of its own, since some fork, which one that has used CUDA must not.
function(add_gpu_suites label program)
  foreach(suite IN LISTS ARGN)
    add_test(NAME ${label}.${suite} COMMAND ${program} --test-suite=${suite})
    set_tests_properties(${label}.${suite} PROPERTIES LABELS ${label} TIMEOUT 900 SKIP_RETURN_CODE 77
                         ENVIRONMENT DOUBLES_WARP=32 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
  endforeach()
endfunction()

set(suites checkpoint experts kernels loading nccl nccl_abort nccl_native nccl_order pipeline)
add_gpu_suites(gpu gpu_tests_cuda ${suites})
add_gpu_suites(doubles gpu_tests_doubles ${suites} nccl_faults nccl_groups nccl_settings strictness)

foreach(script ../system/test_faults.py ../system/test_hangs.py ../system/test_resume.py
               ../system/test_snapshots.py test_frameworks.py test_health.py test_trainer.py)
  stint_add_script(gpu "${CMAKE_CURRENT_SOURCE_DIR}/${script}" STINT_TEST_BACKEND=cuda)
  stint_add_script(doubles "${CMAKE_CURRENT_SOURCE_DIR}/${script}" STINT_TEST_BACKEND=doubles)
endforeach()
foreach(script parallel/test_communicating.py test_healing.py)
  stint_add_script(doubles "${PROJECT_SOURCE_DIR}/tests/system/${script}" STINT_TEST_BACKEND=doubles)
endforeach()
foreach(script test_libtorch.py test_python.py)
  stint_add_script(gpu "${PROJECT_SOURCE_DIR}/tests/system/training/${script}" STINT_TEST_BACKEND=cuda)
endforeach()
foreach(script test_injected.py test_nccl_limits.py)
  stint_add_script(doubles "${CMAKE_CURRENT_SOURCE_DIR}/${script}" STINT_TEST_BACKEND=doubles)
endforeach()
