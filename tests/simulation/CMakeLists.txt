add_executable(simulation simulation_test.cpp restart_load_test.cpp)
stint_compile_as_one(simulation)
target_link_libraries(simulation PRIVATE test_main)
target_compile_options(simulation PRIVATE -O2)
add_test(NAME unit.simulation COMMAND simulation --abort-after=10)
# Run by hand, it takes five times as many seeds.
set_tests_properties(unit.simulation PROPERTIES LABELS simulation TIMEOUT 3000
                     ENVIRONMENT STINT_TEST_SEEDS=20000)
