find_package(pugixml REQUIRED)

# Header-only, so that it is ready long before stint::compiled.
add_executable(topology_probe ../programs/topology_probe.cpp)
target_link_libraries(topology_probe PRIVATE stint::kubernetes)
target_compile_options(topology_probe PRIVATE -O0)

add_library(nvml_double OBJECT nvml_double.cpp)
set_target_properties(nvml_double PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(nvml_double PUBLIC pugixml::pugixml)
target_include_directories(nvml_double PRIVATE "${PROJECT_SOURCE_DIR}/include")

# Builds nvml/NAME/libnvidia-ml.so.1, without the functions that follow.
function(add_nvml_driver name)
  add_library(nvml_${name} SHARED)
  target_link_libraries(nvml_${name} PRIVATE nvml_double)
  set_target_properties(nvml_${name} PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/nvml/${name}")
  set(hidden * ${ARGN})
  file(CONFIGURE OUTPUT ${name}.map CONTENT "{ global: nvml*; local: ${hidden}; };\n")
  target_link_options(nvml_${name} PRIVATE
                      "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  add_dependencies(topology_probe nvml_${name})
endfunction()

set(recent nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetPlatformInfo nvmlDeviceGetC2cModeInfoV)
add_nvml_driver(current)
add_nvml_driver(old ${recent})
add_nvml_driver(oldest ${recent} nvmlDeviceGetGpuFabricInfo nvmlDeviceGetModuleId)
