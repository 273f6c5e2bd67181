# As cpack's CPACK_PROJECT_CONFIG_FILE, this turns the core's package into that of the GStreamer plug-in.

list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 build)
set(CPACK_INSTALL_CMAKE_PROJECTS ${build} tensord gstreamer /)
set(CPACK_DEBIAN_PACKAGE_NAME gstreamer1.0-tensord)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "GStreamer plug-in that shares frames through tensord")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION [[
The elements tensordsink and tensordsrc pass video frames and other buffers
between the processes of one machine without copying them. Python, C++ and C
programs can send and receive the same frames as tensors.]])
set(CPACK_DEBIAN_PACKAGE_SECTION video)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "tensord (>= ${CPACK_PACKAGE_VERSION})")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${build}/lib)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS OFF)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "")
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/stage.cmake)
