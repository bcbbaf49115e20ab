add_library(stint_command_line INTERFACE)
target_include_directories(stint_command_line INTERFACE .)
target_link_libraries(stint_command_line INTERFACE stint::compiled CLI11::CLI11)

add_executable(stint_tool main.cpp checkpoint.cpp report.cpp run.cpp)
target_link_libraries(stint_tool PRIVATE stint_command_line)
set_target_properties(stint_tool PROPERTIES OUTPUT_NAME stint)
target_precompile_headers(stint_tool PRIVATE <CLI/CLI.hpp>)
# Nothing here is worth optimising: the work is in the library.
target_compile_options(stint_tool PRIVATE -O0)
install(TARGETS stint_tool OPTIONAL)
