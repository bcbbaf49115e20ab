add_executable(paced_job paced_job.cpp)
target_link_libraries(paced_job PRIVATE stint_command_line)
target_compile_options(paced_job PRIVATE -ftree-vectorize)

add_executable(all_reduce_bench all_reduce.cpp)
target_link_libraries(all_reduce_bench PRIVATE stint::compiled)
