# Adds a request to copies of the headers, and checks that the compiler insists on its row and then on its handler.
# Run with -DCOMPILER=, -DSOURCE_DIR=, -DWORK_DIR= and -DINCLUDES=, the broker's include folders.

file(REMOVE_RECURSE ${WORK_DIR})
list(TRANSFORM INCLUDES PREPEND -I)

function(copy_with header from to)
  file(READ ${SOURCE_DIR}/src/${header} text)
  string(REGEX REPLACE "${from}" "${to}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "${header} no longer matches ${from}")
  endif()
  file(WRITE ${WORK_DIR}/${header} "${changed}")
endfunction()

# With an empty `complaint` the source must compile.
function(expect source complaint)
  execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -I${WORK_DIR} ${INCLUDES} ${source}
                  RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(complaint STREQUAL "" AND NOT status EQUAL 0)
    message(FATAL_ERROR "${source} should compile:\n${errors}")
  elseif(NOT complaint STREQUAL "" AND (status EQUAL 0 OR NOT errors MATCHES "error:[^\n]*${complaint}"))
    message(FATAL_ERROR "${source} should fail with '${complaint}':\n${errors}")
  endif()
endfunction()

file(WRITE ${WORK_DIR}/table.cpp "#include \"wire/request_traits.hpp\"\n")
copy_with(wire/messages.hpp "(using Call =[^>]*)>"
          "struct Novelty { bool operator==(const Novelty&) const = default; };\n\\1, Novelty>")
expect(${WORK_DIR}/table.cpp "each request needs a row")

copy_with(wire/request_traits.hpp "(};\n  // clang-format on)" "row<Novelty, call, once, none, unchanged, Done>(),\\1")
expect(${WORK_DIR}/table.cpp "")
expect(${SOURCE_DIR}/src/broker/requests/dispatcher.cpp "each request needs exactly one handler")
