# The Debian package, and the program that its test runs.

set(debian ${PROJECT_SOURCE_DIR}/packaging/debian)
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The tensord project <tensord@tensord.invalid>" CACHE STRING "The package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "shared tensor memory for the processes of one machine")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION [[
A daemon that owns a machine's tensor memory and lends it to processes. A
tensor is written once and mapped by every process that needs it. What a
process held is released when it dies, and nothing is lost when the daemon
does.

This package has the service, tensorctl, and the C++ and C client library.]])
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION misc)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd | systemd-standalone-sysusers | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA
  ${debian}/conffiles ${debian}/postinst ${debian}/postrm ${debian}/prerm ${debian}/triggers)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_PRE_BUILD_SCRIPTS ${debian}/stage.cmake)
set(CPACK_STRIP_FILES ON)
include(CPack)

if(TENSORD_TESTS)
  add_executable(package_reader tests/package/reader.cpp)
  target_link_libraries(package_reader PRIVATE tensord::client)
  target_compile_options(package_reader PRIVATE -O0)
  # It is to load the library that the package has installed.
  set_target_properties(package_reader PROPERTIES SKIP_BUILD_RPATH ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
