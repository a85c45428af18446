include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The installed tree finds its own libraries wherever it is put, as a wheel needs.
file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(samebits PROPERTIES INSTALL_RPATH "$ORIGIN/samebits")
set_target_properties(samebits_command PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

install(TARGETS samebits EXPORT samebits-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS samebits_command)
install(DIRECTORY include/ TYPE INCLUDE)
foreach(link IN LISTS SAMEBITS_BUNDLED_LIBRARIES)
  get_filename_component(name "${link}" NAME)
  file(REAL_PATH "${link}" library)
  install(FILES "${library}" DESTINATION ${CMAKE_INSTALL_LIBDIR}/samebits RENAME "${name}")
endforeach()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/samebits)
install(EXPORT samebits-targets NAMESPACE samebits:: FILE samebits-config.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(samebits-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/samebits-config-version.cmake DESTINATION ${package_dir})
