add_library(stint_command_line INTERFACE)
target_include_directories(stint_command_line INTERFACE .)
target_link_libraries(stint_command_line INTERFACE stint::compiled CLI11::CLI11)

add_library(stint_known_stores INTERFACE)
target_include_directories(stint_known_stores INTERFACE .)
target_link_libraries(stint_known_stores INTERFACE stint::etcd stint::s3)

add_executable(stint_tool main.cpp check.cpp checkpoint.cpp crashes.cpp ctl.cpp node_actions.cpp
               place.cpp plan.cpp report.cpp report/server.cpp run.cpp topo.cpp)
target_link_libraries(stint_tool PRIVATE stint_command_line stint_known_stores stint::kubernetes
                      stint::topology_files)
set_target_properties(stint_tool PROPERTIES OUTPUT_NAME stint)
stint_compile_as_one(stint_tool)
install(TARGETS stint_tool OPTIONAL)
