# The shared library, its headers, and the files by which CMake and pkg-config find them wherever the tree is moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/moejit")
install(TARGETS moejit EXPORT moejit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/moejit" TYPE INCLUDE)
install(EXPORT moejit NAMESPACE moejit:: FILE moejit-targets.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(moejit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/moejit-config.cmake" "${CMAKE_CURRENT_BINARY_DIR}/moejit-config-version.cmake"
        DESTINATION "${package_dir}")

file(RELATIVE_PATH includes_from_pc "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/moejit.pc.in" moejit.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/moejit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
