# Stands in for the CUDA runtime, NCCL and cuBLAS, under their own headers. It is a shared library
# because stint looks up NCCL's newer calls by name, and NVTX loads its profiler by path.
add_library(gpu_doubles SHARED cublas.cpp device.cpp kernels.cpp links.cpp memory.cpp
            nccl_collectives.cpp nccl_kernel.cpp nccl_launch.cpp nccl_lifecycle.cpp
            nccl_parameters.cpp profiler.cpp runtime.cpp script.cpp streams.cpp)
target_link_libraries(gpu_doubles PUBLIC gpu_headers PRIVATE stint::stint)
set_source_files_properties(cublas.cpp PROPERTIES COMPILE_OPTIONS -O3)
