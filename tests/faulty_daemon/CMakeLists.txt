# The daemon's own objects, with some of their calls turned to these files by the linker. It is never installed.
add_executable(faulty_daemon faults.cpp handler_faults.cpp)
target_link_libraries(faulty_daemon PRIVATE tensord_daemon_objects)
target_compile_options(faulty_daemon PRIVATE -O0)
foreach(symbol clock_gettime fallocate
    _ZN7tensord4wire10check_nameESt17basic_string_viewIcSt11char_traitsIcEE
    _ZN7tensord6broker6Broker6handleEmNS_4wire7RequestEm
    _ZNK7tensord6broker6Broker7welcomeEm
    _ZN7tensord6broker6Broker13remove_clientEmm)
  target_link_options(faulty_daemon PRIVATE -Wl,--wrap=${symbol})
endforeach()
