# The one translation unit that sees Asio and Beast. They are slow to compile, and it seldom changes.
tensord_library(io tensord_base)
target_include_directories(tensord_io PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tensord_io PRIVATE Boost::headers)

add_subdirectory(config)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX "^(config|io)/")
# The tests link these into a daemon with faults too.
add_library(tensord_daemon_objects OBJECT ${sources})
target_link_libraries(tensord_daemon_objects PUBLIC
  tensord_journal tensord_providers tensord_system_memory tensord_config tensord_io Boost::headers CLI11::CLI11
  tensord_xxhash SQLite::SQLite3)
if(TENSORD_PORTABLE)
  # Only their headers. spdlog's own target for that would still link fmt's library.
  target_include_directories(tensord_daemon_objects SYSTEM PUBLIC
    $<TARGET_PROPERTY:spdlog::spdlog,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(tensord_daemon_objects PUBLIC SPDLOG_FMT_EXTERNAL FMT_HEADER_ONLY)
else()
  target_link_libraries(tensord_daemon_objects PUBLIC spdlog::spdlog)
endif()
add_executable(tensord_daemon)
target_link_libraries(tensord_daemon PRIVATE tensord_daemon_objects)
set_target_properties(tensord_daemon PROPERTIES OUTPUT_NAME tensord)
install(TARGETS tensord_daemon)
