# The driver is loaded at run time, and api.hpp declares it, so this needs no toolkit.

# Never built when CUDA is: it gives clang-tidy the compile command.
add_library(tensord_cuda_absent STATIC EXCLUDE_FROM_ALL absent.cpp cuda_mapper.cpp)
target_link_libraries(tensord_cuda_absent PUBLIC tensord_tensor)

if(NOT TENSORD_CUDA STREQUAL "" AND NOT TENSORD_CUDA)
  message(STATUS "CUDA is left out, because TENSORD_CUDA is ${TENSORD_CUDA}")
  add_library(tensord_cuda_mapper ALIAS tensord_cuda_absent)
  add_library(tensord_cuda_provider ALIAS tensord_cuda_absent)
  return()
endif()

add_library(tensord_cuda_driver STATIC driver.cpp)
target_link_libraries(tensord_cuda_driver PUBLIC tensord_tensor PRIVATE ${CMAKE_DL_LIBS})
add_library(tensord_cuda_mapper STATIC context_fence.cpp cuda_mapper.cpp gpu.cpp mappings.cpp staging.cpp stream_fence.cpp)
target_link_libraries(tensord_cuda_mapper PUBLIC tensord_cuda_driver)
add_library(tensord_cuda_provider STATIC cuda_provider.cpp)
target_link_libraries(tensord_cuda_provider PUBLIC tensord_cuda_driver)
