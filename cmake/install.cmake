include(CMakePackageConfigHelpers)

set(STINT_SOURCE_DESTINATION "${CMAKE_INSTALL_DATADIR}/stint/src")
set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/stint")

configure_package_config_file(
  cmake/stint-config.cmake.in stint-config.cmake INSTALL_DESTINATION "${package_dir}"
  PATH_VARS CMAKE_INSTALL_INCLUDEDIR STINT_SOURCE_DESTINATION
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(stint-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/stint TYPE INCLUDE)
install(DIRECTORY src/ DESTINATION "${STINT_SOURCE_DESTINATION}")
install(FILES LICENSE TYPE DOC)
install(FILES cmake/stint-targets.cmake "${PROJECT_BINARY_DIR}/stint-config.cmake"
              "${PROJECT_BINARY_DIR}/stint-config-version.cmake" DESTINATION "${package_dir}")
