# The GStreamer plug-in. It is built with the whole tree, or on its own against an installed tensord.

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build")
  project(tensord_gstreamer LANGUAGES CXX)
  find_package(tensord REQUIRED)
  set(PROJECT_VERSION ${tensord_VERSION})
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
  set(alone ON)
endif()

find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(GSTREAMER QUIET IMPORTED_TARGET GLOBAL
    gstreamer-1.0>=1.20 gstreamer-base-1.0 gstreamer-video-1.0 gstreamer-allocators-1.0)
endif()
# pkg-config finds the host's GStreamer also for a compiler that has other libraries, or is for another machine.
if(GSTREAMER_FOUND)
  include(CheckCXXSymbolExists)
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::GSTREAMER)
  check_cxx_symbol_exists(gst_init gst/gst.h GSTREAMER_LINKS)
endif()
if(NOT GSTREAMER_FOUND OR NOT GSTREAMER_LINKS)
  set(cure "sudo apt install pkg-config libgstreamer-plugins-base1.0-dev")
  if(TENSORD_GSTREAMER STREQUAL "AUTO")
    message(STATUS "The GStreamer plug-in is left out. To build it, run: ${cure}")
    return()
  endif()
  # The leading space keeps CMake from breaking the line.
  message(FATAL_ERROR " The plug-in needs GStreamer 1.20 or later. Run this, or its equivalent: ${cure}")
endif()

add_library(gsttensord MODULE
  allocator.cpp connection.cpp formats.cpp label.cpp memory.cpp packer.cpp plugin.cpp sink.cpp source.cpp timeline.cpp
  unpacker.cpp)
target_link_libraries(gsttensord PRIVATE tensord::client PkgConfig::GSTREAMER)
target_compile_definitions(gsttensord PRIVATE PLUGIN_VERSION="${PROJECT_VERSION}")
# In a folder of its own, because GStreamer loads every library in a folder that it searches.
set_target_properties(gsttensord PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/gstreamer-1.0)

pkg_get_variable(plugins gstreamer-1.0 pluginsdir)
if(alone)
  set(TENSORD_GSTREAMER_DIR ${plugins} CACHE PATH "Where the plug-in is installed")
  install(TARGETS gsttensord DESTINATION ${TENSORD_GSTREAMER_DIR})
else()
  # Only on request, so that what is installed of the core never depends on GStreamer.
  pkg_get_variable(prefix gstreamer-1.0 prefix)
  file(RELATIVE_PATH plugins ${prefix} ${plugins})
  set_target_properties(gsttensord PROPERTIES INSTALL_RPATH "")
  install(TARGETS gsttensord DESTINATION ${plugins} COMPONENT gstreamer EXCLUDE_FROM_ALL)
endif()
