include(GoogleTest)

# Neither these suites nor the code that they test start a thread, so the thread sanitizer has nothing to find there.
set(without_threads broker config cuda_api journal memory)

# tensord_test(FOLDER [DEPENDENCY...]): the program FOLDER_test, made of all sources below FOLDER/.
function(tensord_test folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE .)
  target_link_libraries(${folder}_test PRIVATE ${ARGN} GTest::gtest_main)
  # Optimising test bodies doubles their build time and makes no test faster.
  target_compile_options(${folder}_test PRIVATE -O0)
  set_target_properties(${folder}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(TENSORD_SANITIZE STREQUAL "thread" AND folder IN_LIST without_threads)
    set_target_properties(${folder}_test PROPERTIES EXCLUDE_FROM_ALL ON)
  else()
    gtest_discover_tests(${folder}_test DISCOVERY_MODE PRE_TEST TEST_PREFIX ${folder}. ${test_filter})
  endif()
endfunction()

tensord_test(base tensord_base)
tensord_test(tensor tensord_tensor)
tensord_test(memory tensord_system_memory)
tensord_test(config tensord_config)
target_compile_definitions(config_test PRIVATE EXAMPLE_CONFIG="${PROJECT_SOURCE_DIR}/config/tensord.toml")
tensord_test(formats tensord_formats -Wl,--wrap=open,--wrap=pread)

tensord_test(shared tensord_shared)
tensord_test(broker tensord_journal)

# What the tests that start real processes share.
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC . $<TARGET_PROPERTY:tensord_client,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(test_support PRIVATE -O0)
target_link_libraries(test_support PUBLIC tensord_wire GTest::gtest ${CMAKE_DL_LIBS} rt)
if(TENSORD_SANITIZE)
  target_compile_definitions(test_support PUBLIC TENSORD_TEST_SANITIZED)
endif()
add_dependencies(test_support tensord_daemon)

tensord_test(wire test_support)
find_program(PROTOC protoc REQUIRED)
target_compile_definitions(wire_test PRIVATE
  PROTOC="${PROTOC}" PROTO_DIR="${PROJECT_SOURCE_DIR}/proto" STORED_DIR="${CMAKE_CURRENT_SOURCE_DIR}/wire/stored")
if(NOT TENSORD_SANITIZE)
  add_test(NAME wire.RequestWithoutARowOrAHandlerDoesNotCompile
    COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
      -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/incomplete_request
      "-DINCLUDES=$<TARGET_PROPERTY:tensord_broker,INCLUDE_DIRECTORIES>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/wire/incomplete_request.cmake)
endif()
tensord_test(daemon test_support tensord_io)
tensord_test(client tensord::client test_support tensord_system_memory nlohmann_json::nlohmann_json)
# For the DLPack structs, which users bring themselves.
target_include_directories(client_test PRIVATE ${PROJECT_SOURCE_DIR}/client/src)
tensord_test(channel tensord::client test_support)
if(NOT TENSORD_SANITIZE)
  tensord_test(model test_support)
  target_compile_definitions(model_test PRIVATE
    MODELS="${CMAKE_CURRENT_SOURCE_DIR}/model" C_COMPILER="${CMAKE_C_COMPILER}")
endif()
tensord_test(client_parts tensord_client_objects)
tensord_test(fences tensord_client_objects test_support)
tensord_test(loans tensord_client_objects test_support -Wl,--wrap=send)

# They need devices that only the virtual machine is sure to have, and that runs the release build.
if(NOT TENSORD_SANITIZE)
  add_executable(camera_example ../examples/v4l2/camera.cpp)
  target_link_libraries(camera_example PRIVATE tensord::client)
  set_target_properties(camera_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_executable(power_workload power/workload.cpp)
  target_link_libraries(power_workload PRIVATE tensord::client tensord_base)
  target_compile_options(power_workload PRIVATE -O0)
  set_target_properties(power_workload PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  tensord_test(dma tensord::client test_support)
  target_compile_definitions(dma_test PRIVATE CAMERA_EXAMPLE="$<TARGET_FILE:camera_example>")
  add_dependencies(dma_test camera_example)
endif()

if(TARGET gsttensord)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(GSTREAMER_APP REQUIRED IMPORTED_TARGET gstreamer-app-1.0)
  # The suites of devices are left to scripts/test-vm.
  set(test_filter TEST_FILTER -Devices*)
  tensord_test(gstreamer tensord::client test_support PkgConfig::GSTREAMER PkgConfig::GSTREAMER_APP)
  unset(test_filter)
  target_compile_definitions(gstreamer_test PRIVATE PLUGIN="$<TARGET_FILE:gsttensord>")
  add_dependencies(gstreamer_test gsttensord)
endif()

if(TARGET tensord_cuda_header)
  add_subdirectory(cuda_double)
  tensord_test(cuda_api tensord_base tensord_cuda_header)
  tensord_test(cuda tensord::client test_support tensord_cuda_header)
  add_dependencies(cuda_test tensorctl)
  target_include_directories(cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/client/src)
else()
  # For scripts/test, which asks for it by name.
  add_custom_target(cuda_double)
endif()

tensord_test(capi tensord::client test_support)
target_sources(capi_test PRIVATE capi/from_c.c)
set_source_files_properties(capi/from_c.c PROPERTIES COMPILE_OPTIONS "-std=c99;-pedantic-errors;-Wstrict-prototypes")

# Only the release library is small, and programs outside the tree cannot load one that has a sanitizer.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT TENSORD_SANITIZE)
  tensord_test(install tensord::client test_support)
  target_compile_definitions(install_test PRIVATE
    CMAKE="${CMAKE_COMMAND}" C_COMPILER="${CMAKE_C_COMPILER}" CXX_COMPILER="${CMAKE_CXX_COMPILER}"
    GENERATOR="${CMAKE_GENERATOR}" BUILD_DIR="${PROJECT_BINARY_DIR}" SOURCE_DIR="${PROJECT_SOURCE_DIR}"
    LIB_DIR="${CMAKE_INSTALL_LIBDIR}")
  if(TARGET tensorctl)
    add_dependencies(install_test tensorctl)
  endif()
  add_test(NAME install.MissingLibrariesAreNamedInOneLine
    COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B ${CMAKE_CURRENT_BINARY_DIR}/missing_libraries -G ${CMAKE_GENERATOR}
      -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON)
  set_tests_properties(install.MissingLibrariesAreNamedInOneLine PROPERTIES
    PASS_REGULAR_EXPRESSION "To build tensord[^\n]*apt install libcli11-dev libspdlog-dev\n")
  # Never built: they give clang-tidy the compile commands of programs that the tests compile.
  add_library(example_sources OBJECT EXCLUDE_FROM_ALL ../examples/c/by_name.c ../examples/cpp/by_ticket.cpp)
  target_link_libraries(example_sources PRIVATE tensord::client)
  add_library(compat_peers OBJECT EXCLUDE_FROM_ALL compat/peers/peer.c compat/peers/peer.cpp)
  target_link_libraries(compat_peers PRIVATE tensord::client)
endif()
tensord_test(service tensord::client test_support)
add_dependencies(service_test tensorctl)
tensord_test(disk tensord::client test_support)
target_compile_definitions(disk_test PRIVATE DISK_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/disk/samples")
add_dependencies(disk_test tensorctl)
tensord_test(cli tensord::client test_support nlohmann_json::nlohmann_json)
add_dependencies(cli_test tensorctl)

tensord_test(journal tensord_journal)
target_compile_definitions(journal_test PRIVATE JOURNAL_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/journal/samples")
add_subdirectory(faulty_daemon)
tensord_test(restart tensord::client test_support)
add_dependencies(restart_test faulty_daemon)
