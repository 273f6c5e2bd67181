cmake_minimum_required(VERSION 3.22)

find_program(any_compiler NAMES c++ g++ clang++ NO_CACHE)
if(NOT any_compiler AND NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE AND NOT DEFINED ENV{CXX})
  message(FATAL_ERROR " To build tensord, first run this, or its equivalent: sudo apt install g++")
endif()
project(tensord VERSION 0.1.0 DESCRIPTION "Shared tensor memory for the processes of one machine" LANGUAGES C CXX)

option(TENSORD_TESTS "Build the tests" ON)
option(TENSORD_BENCH "Build the benchmarks and the demo" ON)
option(TENSORD_FUZZ "Build the fuzzers; needs Clang" OFF)
option(TENSORD_PORTABLE "Link all but the C library into the programs, as the wheels do" OFF)
option(TENSORD_PYTHON "Build the Python module; needs nanobind" OFF)
set(TENSORD_CUDA "$ENV{TENSORD_CUDA}" CACHE STRING "OFF leaves CUDA out; ON also insists on building its tests")
# Each compiler has warnings of its own, and one that CI does not use must not stop a user's build.
set(strict OFF)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\.")
  set(strict ON)
endif()
option(TENSORD_WERROR "Treat warnings as errors" ${strict})
set(TENSORD_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

include(GNUInstallDirs)
include(cmake/toolchain.cmake)

include(cmake/dependencies.cmake)

add_subdirectory(src)
add_subdirectory(src/journal)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(cli)

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/service.cmake)
  include(cmake/debian.cmake)
endif()

if(TENSORD_TESTS OR TENSORD_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

if(TENSORD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  # They start their daemons and workers with the tests' fixtures.
  if(TENSORD_BENCH)
    add_subdirectory(bench)
  endif()
endif()
