find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

add_subdirectory(config)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The tests link these into a daemon with faults too.
add_library(tensord_daemon_objects OBJECT ${sources})
target_link_libraries(tensord_daemon_objects PUBLIC
  tensord_journal tensord_providers tensord_system_memory tensord_config Boost::headers spdlog::spdlog CLI11::CLI11
  PkgConfig::systemd)
add_executable(tensord_daemon)
target_link_libraries(tensord_daemon PRIVATE tensord_daemon_objects)
set_target_properties(tensord_daemon PROPERTIES OUTPUT_NAME tensord)
install(TARGETS tensord_daemon)
