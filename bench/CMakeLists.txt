add_executable(paced_job programs/paced_job.cpp)
target_link_libraries(paced_job PRIVATE example_common stint_command_line stint_known_stores)
target_compile_options(paced_job PRIVATE -ftree-vectorize)

add_executable(collectives_bench collectives/host.cpp)
target_link_libraries(collectives_bench PRIVATE stint::compiled)

if(TARGET stint::mpi)
  add_executable(collectives_mpi collectives/open_mpi.cpp)
  target_link_libraries(collectives_mpi PRIVATE stint::mpi)
endif()

add_executable(bare_loop programs/bare_loop.cpp)
target_link_libraries(bare_loop PRIVATE stint::compiled)

add_executable(corrupted_job programs/corrupted_job.cpp)
target_link_libraries(corrupted_job PRIVATE stint::compiled)
target_compile_options(corrupted_job PRIVATE -ftree-vectorize)

add_executable(loader_bench programs/loader.cpp)
target_link_libraries(loader_bench PRIVATE stint::compiled)

add_executable(log_summary_bench programs/log_summary.cpp)
target_link_libraries(log_summary_bench PRIVATE stint::compiled)

add_executable(many_tensors_bench programs/many_tensors.cpp)
target_link_libraries(many_tensors_bench PRIVATE stint::compiled)

add_executable(membership_bench programs/membership.cpp)
target_link_libraries(membership_bench PRIVATE stint::compiled)

add_executable(parallel_bench parallel/main.cpp)
target_link_libraries(parallel_bench PRIVATE stint::compiled)

add_executable(placement_bench placement/main.cpp)
target_link_libraries(placement_bench PRIVATE stint::compiled)

add_executable(s3_bench programs/s3_transfer.cpp)
target_link_libraries(s3_bench PRIVATE stint::compiled stint::s3)

add_executable(scale_bench scale/main.cpp scale/interposers.cpp)
target_link_libraries(scale_bench PRIVATE stint::compiled)

add_executable(storage_bench programs/storage.cpp)
target_link_libraries(storage_bench PRIVATE stint::compiled)

if(STINT_HAS_CUDA)
  stint_add_cuda_program(paced_job programs/paced_job.cpp)
  target_link_libraries(paced_job_objects PUBLIC stint_command_line stint_known_stores)

  stint_add_cuda_program(gpu_bench gpu_bench/main.cpp)
  target_link_libraries(gpu_bench_cuda PRIVATE CUDA::cublas)
endif()
