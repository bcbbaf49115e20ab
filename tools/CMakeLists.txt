add_library(stint_command_line INTERFACE)
target_include_directories(stint_command_line INTERFACE .)
target_link_libraries(stint_command_line INTERFACE stint::compiled CLI11::CLI11)

add_executable(stint_tool main.cpp checkpoint.cpp report.cpp run.cpp)
target_link_libraries(stint_tool PRIVATE stint_command_line)
# One translation unit compiles CLI11 once, and nothing here is worth optimising.
set_target_properties(stint_tool PROPERTIES OUTPUT_NAME stint UNITY_BUILD ON)
target_compile_options(stint_tool PRIVATE -O0)
install(TARGETS stint_tool OPTIONAL)
