add_executable(minimal minimal/minimal.cpp)
target_link_libraries(minimal PRIVATE stint::compiled)

if(STINT_HAS_CUDA)
  configure_file(minimal/minimal.cpp minimal.cu COPYONLY)
  add_executable(minimal_cu "${CMAKE_CURRENT_BINARY_DIR}/minimal.cu")
  add_executable(minimal_nccl minimal/minimal_nccl.cu)
  target_link_libraries(minimal_nccl PRIVATE stint::nccl)
  foreach(program minimal_cu minimal_nccl)
    target_link_libraries(${program} PRIVATE stint::compiled)
    target_compile_options(${program} PRIVATE --Werror=all-warnings -Xcompiler=-Wall,-Werror)
  endforeach()
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET GLOBAL openblas)
option(STINT_NATIVE "Tune the GPT example for this machine's processor" ON)

add_library(gpt STATIC gpt/adamw.cpp gpt/layers.cpp gpt/model.cpp)
target_include_directories(gpt PUBLIC .)
target_link_libraries(gpt PUBLIC stint::compiled PkgConfig::openblas)
target_compile_options(gpt PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math
                       -ffp-contract=fast $<$<BOOL:${STINT_NATIVE}>:-march=native>)

add_executable(train_gpt gpt/train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE gpt stint_command_line)
target_compile_options(train_gpt PRIVATE -O1)
