#include "memory/mappers.hpp"

#include "base/fail.hpp"
#include "memory/cuda/cuda_mapper.hpp"
#include "memory/dma/dma_mapper.hpp"
#include "memory/shm/shm_mapper.hpp"

namespace tensord::memory {
namespace {

// The kinds that the CPU can address, by their numbers.
constinit auto host_mappers = std::to_array<const Mapper& (*)()>({nullptr, shm_mapper, dma_mapper});

}  // namespace

std::array<const DeviceMapper*, 1> device_kinds() { return {&cuda_mapper()}; }

const DeviceMapper* devices_for(Memory memory) {
  for (const DeviceMapper* kind : device_kinds()) {
    if (kind->memory() == memory) return kind;
  }
  return nullptr;
}

const Mapper& mapper_for(Memory memory) {
  if (const DeviceMapper* kind = devices_for(memory)) return *kind;
  const auto number = static_cast<std::size_t>(memory);
  if (number >= host_mappers.size() || host_mappers[number] == nullptr)
    fail(Code::unsupported, "this client library cannot map ", to_string(memory), " memory; upgrade it");
  return host_mappers[number]();
}

const DeviceMapper& host_device_kind() { return cuda_mapper(); }

void install_mapper(Memory memory, const Mapper& (*mapper)()) {
  host_mappers.at(static_cast<std::size_t>(memory)) = mapper;
}

}  // namespace tensord::memory
