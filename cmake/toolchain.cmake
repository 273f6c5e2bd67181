# Compiler and linker settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_SANITIZE "-O0 -g1 -D_GLIBCXX_ASSERTIONS")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# Installed programs find libtensord in any prefix, wherever it is moved.
if(NOT SKBUILD AND NOT DEFINED CMAKE_INSTALL_RPATH)
  file(RELATIVE_PATH library_from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set(CMAKE_INSTALL_RPATH $ORIGIN/${library_from_programs})
endif()

add_compile_options(-Wall -Wextra -Wshadow -ffunction-sections -fdata-sections -fno-semantic-interposition -fno-plt)
# Option structs are filled with designated initializers that name only what differs from the default.
add_compile_options(-Wno-missing-field-initializers)
add_link_options(-Wl,--gc-sections -Wl,--as-needed)
# Not libgcc too: two copies of the unwinder cannot pass an exception from the library to a program.
if(TENSORD_PORTABLE)
  add_link_options(-static-libstdc++)
endif()
if(TENSORD_WERROR)
  add_compile_options(-Werror)
endif()
# It joins loads of fields that were just stored one by one, and the processor then waits for those stores.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)
# GCC 12 reports overlapping copies in ordinary std::string concatenation (GCC bug 105329).
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)
endif()

# Clang reports what libstdc++ 12 itself calls inside std::stable_sort. GCC still reports our own such calls.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)

if(TENSORD_SANITIZE)
  add_compile_options(-fsanitize=${TENSORD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TENSORD_SANITIZE})
  # The CUDA driver's functions are declared with plain integers for its enums, which only Clang has a check against.
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  # The thread sanitizer does not model fences. Ours order reads of another process's writes, which it cannot see anyway.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

# The counters lie in a mapped file, because the tests kill many of their processes.
if(CMAKE_BUILD_TYPE STREQUAL "Coverage")
  set(profile -fprofile-instr-generate=${PROJECT_BINARY_DIR}/counts/%m.profraw -fprofile-continuous)
  add_compile_options(${profile} -fcoverage-mapping -fprofile-update=atomic)
  add_link_options(${profile})
endif()

if(TENSORD_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/uncovered.txt)
endif()

# One translation unit for each target builds three times as fast, and lets hot paths be inlined across files. Names in
# unnamed namespaces must therefore differ within a target. Turn it off to rebuild quickly after a small change.
if(NOT DEFINED CMAKE_UNITY_BUILD AND CMAKE_BUILD_TYPE MATCHES "Release|Sanitize")
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let checkouts in different folders share the cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

# Ninja's default of two jobs more than there are cores only costs memory with translation units this large.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set_property(GLOBAL PROPERTY JOB_POOLS compile=${cores})
set(CMAKE_JOB_POOL_COMPILE compile)

find_package(Threads REQUIRED)

# tensord_library(NAME [DEPENDENCY...]): the static library tensord_NAME, made of all sources below this folder's NAME/.
function(tensord_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(tensord_${name} STATIC ${sources})
  target_link_libraries(tensord_${name} PUBLIC ${ARGN})
endfunction()
