add_executable(simulation simulation_test.cpp restart_load_test.cpp)
stint_compile_as_one(simulation)
target_link_libraries(simulation PRIVATE test_main)
target_compile_options(simulation PRIVATE -O2)
add_test(NAME unit.simulation COMMAND simulation --abort-after=10)
# The longest test starts first, so that no core idles at the end.
set_tests_properties(unit.simulation PROPERTIES LABELS simulation TIMEOUT 3000 COST 1000)
