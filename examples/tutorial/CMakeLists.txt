cmake_minimum_required(VERSION 3.25)
project(tutorial LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)  # stint's own build has the targets already.
  find_package(stint 0.1 REQUIRED)
endif()

foreach(step plain job parallel sharded fsdp stages experts)
  add_executable(tutorial_${step} ${step}.cpp)
  target_link_libraries(tutorial_${step} PRIVATE stint::compiled)
endforeach()
