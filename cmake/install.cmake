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
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(FILES cmake/stint-targets.cmake "${PROJECT_BINARY_DIR}/stint-config.cmake"
              "${PROJECT_BINARY_DIR}/stint-config-version.cmake" DESTINATION "${package_dir}")

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
# Without the command, the archive suits any processor.
set(CPACK_PACKAGE_FILE_NAME stint-${PROJECT_VERSION})
if(STINT_DEVELOPER)
  string(APPEND CPACK_PACKAGE_FILE_NAME -${CMAKE_SYSTEM_PROCESSOR})
endif()
include(CPack)
