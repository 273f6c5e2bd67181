# A layer's include/ folder holds the few types that the client's public headers share with it.
tensord_library(base Threads::Threads)
target_include_directories(tensord_base PUBLIC . base/include)
target_compile_definitions(tensord_base PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")

tensord_library(tensor tensord_base)
target_include_directories(tensord_tensor PUBLIC tensor/include)

add_library(tensord_system_memory STATIC memory/system_memory.cpp)
target_link_libraries(tensord_system_memory PUBLIC tensord_base)

tensord_library(formats tensord_tensor)
target_link_libraries(tensord_formats PRIVATE nlohmann_json::nlohmann_json)

tensord_library(shared tensord_tensor)

add_subdirectory(memory/cuda)
add_library(tensord_dma_buf STATIC memory/dma/dma_buf.cpp)
target_link_libraries(tensord_dma_buf PUBLIC tensord_base)
add_library(tensord_mappers STATIC memory/mappers.cpp memory/shm/shm_mapper.cpp memory/dma/dma_mapper.cpp)
target_link_libraries(tensord_mappers PUBLIC tensord_tensor tensord_dma_buf tensord_cuda_mapper)
add_library(tensord_providers STATIC
  memory/providers.cpp memory/shm/shm_provider.cpp memory/dma/dma_provider.cpp memory/cuda/cuda_pools.cpp)
target_link_libraries(tensord_providers PUBLIC tensord_tensor tensord_dma_buf tensord_cuda_provider PRIVATE Boost::headers rt)

# The lite runtime has no global registry of messages, so it cannot clash with another protobuf in the same process.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/proto)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/tensord.pb.cc ${generated}/tensord.pb.h
  COMMAND protobuf::protoc --cpp_out=${generated} --proto_path=${PROJECT_SOURCE_DIR}/proto tensord.proto
  DEPENDS ${PROJECT_SOURCE_DIR}/proto/tensord.proto)
add_library(tensord_proto STATIC ${generated}/tensord.pb.cc)
target_include_directories(tensord_proto SYSTEM PUBLIC ${generated})
target_compile_options(tensord_proto PRIVATE -w)
target_link_libraries(tensord_proto PUBLIC protobuf::libprotobuf-lite)

tensord_library(wire tensord_base)
target_link_libraries(tensord_wire PRIVATE tensord_proto Boost::headers)

tensord_library(broker tensord_wire tensord_shared Boost::headers)
