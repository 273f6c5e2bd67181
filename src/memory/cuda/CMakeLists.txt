# Only the toolkit's header is needed: the driver is loaded at run time.
if(NOT TENSORD_CUDA STREQUAL "OFF")
  find_path(TENSORD_CUDA_INCLUDE cuda.h PATH_SUFFIXES include
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda)
endif()

# Never built when CUDA is: it gives clang-tidy the compile command.
add_library(tensord_cuda_absent STATIC EXCLUDE_FROM_ALL absent.cpp cuda_mapper.cpp)
target_link_libraries(tensord_cuda_absent PUBLIC tensord_tensor)

if(TENSORD_CUDA STREQUAL "OFF" OR NOT TENSORD_CUDA_INCLUDE)
  if(TENSORD_CUDA STREQUAL "ON")
    message(FATAL_ERROR "TENSORD_CUDA is ON, but cuda.h was not found. Install the CUDA Toolkit or set CUDA_HOME.")
  endif()
  message(STATUS "CUDA is left out: cuda.h was not found (set CUDA_HOME), or TENSORD_CUDA is OFF")
  add_library(tensord_cuda_mapper ALIAS tensord_cuda_absent)
  add_library(tensord_cuda_provider ALIAS tensord_cuda_absent)
  return()
endif()

message(STATUS "CUDA is included, with ${TENSORD_CUDA_INCLUDE}/cuda.h")
add_library(tensord_cuda_header INTERFACE)
target_include_directories(tensord_cuda_header SYSTEM INTERFACE ${TENSORD_CUDA_INCLUDE})

add_library(tensord_cuda_driver STATIC driver.cpp)
target_link_libraries(tensord_cuda_driver PUBLIC tensord_tensor PRIVATE tensord_cuda_header ${CMAKE_DL_LIBS})
add_library(tensord_cuda_mapper STATIC cuda_mapper.cpp gpu.cpp mappings.cpp staging.cpp stream_fence.cpp)
target_link_libraries(tensord_cuda_mapper PUBLIC tensord_cuda_driver PRIVATE tensord_cuda_header)
add_library(tensord_cuda_provider STATIC cuda_provider.cpp)
target_link_libraries(tensord_cuda_provider PUBLIC tensord_cuda_driver PRIVATE tensord_cuda_header)
