add_library(tensord_config STATIC config.cpp config_text.cpp principals.cpp reload.cpp setting.cpp)
target_include_directories(tensord_config PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tensord_config PUBLIC tensord_io tensord_tensor PRIVATE tomlplusplus::tomlplusplus)
