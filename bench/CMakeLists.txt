find_package(benchmark REQUIRED)

add_library(bench_checkpoint STATIC checkpoint.cpp)
target_link_libraries(bench_checkpoint PUBLIC tensord::client test_support)

add_executable(tensord-demo demo/main.cpp demo/team.cpp demo/workers.cpp)
target_link_libraries(tensord-demo PRIVATE bench_checkpoint tensord_formats)
add_test(NAME demo COMMAND tensord-demo)

set(harness harness.cpp host.cpp progress.cpp report.cpp)
add_executable(tensord-bench
  ${harness} channels.cpp daemon.cpp disk.cpp dma.cpp pauses.cpp requests.cpp restart.cpp
  scaling.cpp storage.cpp weights.cpp)
target_link_libraries(tensord-bench PRIVATE bench_checkpoint benchmark::benchmark nlohmann_json::nlohmann_json)
add_dependencies(tensord-bench tensord-demo)

add_executable(tensord-counts counts.cpp)
target_link_libraries(tensord-counts PRIVATE tensord::client)

# iceoryx is measured where it is installed.
find_program(ICEORYX_ROUDI iox-roudi)
find_library(ICEORYX_LIBRARY iceoryx_binding_c)
file(GLOB iceoryx_folders /usr/include/iceoryx/v2*)
find_path(ICEORYX_HEADERS iceoryx_binding_c/publisher.h PATHS ${iceoryx_folders})
set(roudi "")
if(ICEORYX_ROUDI AND ICEORYX_LIBRARY AND ICEORYX_HEADERS)
  set(roudi ${ICEORYX_ROUDI})
  add_executable(iceoryx-round-trip iceoryx_round_trip.cpp)
  target_include_directories(iceoryx-round-trip SYSTEM PRIVATE ${ICEORYX_HEADERS})
  target_link_libraries(iceoryx-round-trip PRIVATE tensord_base ${ICEORYX_LIBRARY})
  add_dependencies(tensord-bench iceoryx-round-trip)
endif()
set_source_files_properties(channels.cpp PROPERTIES COMPILE_DEFINITIONS ICEORYX_ROUDI="${roudi}")

if(TARGET tensord_cuda_header)
  add_executable(tensord-gpu-bench ${harness} gpu.cpp gpu_producers.cpp)
  target_compile_definitions(tensord-gpu-bench PRIVATE TENSORD_GPU_BENCH)
  target_link_libraries(tensord-gpu-bench PRIVATE
    bench_checkpoint benchmark::benchmark nlohmann_json::nlohmann_json tensord_cuda_header Boost::headers)
endif()
