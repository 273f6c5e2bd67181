file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tensorctl ${sources})
target_include_directories(tensorctl PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tensorctl PRIVATE
  tensord::client tensord_wire tensord_providers CLI11::CLI11 nlohmann_json::nlohmann_json)

install(TARGETS tensorctl)
