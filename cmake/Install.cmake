include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/bigtorch")

install(TARGETS bigtorch EXPORT bigtorchTargets FILE_SET HEADERS)
install(EXPORT bigtorchTargets NAMESPACE bigtorch:: DESTINATION "${package_dir}")
configure_package_config_file(cmake/bigtorchConfig.cmake.in bigtorchConfig.cmake
                              INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(bigtorchConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/bigtorchConfig.cmake" "${PROJECT_BINARY_DIR}/bigtorchConfigVersion.cmake"
              cmake/bigtorchTorch.cmake DESTINATION "${package_dir}")
install(PROGRAMS python/bigtorch_export.py TYPE BIN)
install(FILES LICENSE TYPE DOC)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "bigtorch-${PROJECT_VERSION}-torch${BIGTORCH_TORCH_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
