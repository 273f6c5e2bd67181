execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# The module has the client linked in, because it needs more of it than the public interface.
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(tensord_python NOMINSIZE STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN tensord ${sources})
target_link_libraries(tensord_python PRIVATE tensord_client_objects)
target_link_options(tensord_python PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w)
  endif()
endforeach()
set_target_properties(tensord_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/tensord)

# With these links, PYTHONPATH=build/PRESET/python is the package, without installing it.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/tensord)
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${PROJECT_BINARY_DIR}/python/tensord/bin SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tensord/*.py)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${PROJECT_BINARY_DIR}/python/${module} SYMBOLIC)
endforeach()
