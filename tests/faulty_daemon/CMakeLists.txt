# The daemon's own objects, with some of their calls turned to faults.cpp by the linker. It is never installed.
add_executable(faulty_daemon faults.cpp)
target_link_libraries(faulty_daemon PRIVATE tensord_daemon_objects)
target_link_options(faulty_daemon PRIVATE -Wl,--wrap=clock_gettime)
