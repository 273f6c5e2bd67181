#include "devices/device_choice.hpp"

#include <algorithm>
#include <charconv>
#include <span>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "memory/mappers.hpp"

namespace tensord::detail {
namespace {

using memory::DeviceInfo;
using memory::DeviceMapper;

std::string name_of(const DeviceMapper& kind, const DeviceInfo& device) {
  return cat(to_string(kind.memory()), ":", device.ordinal);
}

const DeviceInfo* numbered_device(const Placement& placement) {
  const std::string& name = placement.device;
  const std::size_t colon = name.find(':');
  if (colon == std::string::npos) return nullptr;
  int ordinal = INT32_MAX;
  std::from_chars(name.data() + colon + 1, name.data() + name.size(), ordinal);
  return &kind_of_device(name)->find(ordinal);
}

[[noreturn]] void fail_without_pools(const DeviceMapper& kind) {
  std::string why = "its config has none, or it found no GPU that works";
  try {
    std::ignore = kind.visible();
  } catch (const Error& error) {
    why = error.what();
  }
  fail(Code::unsupported, "the daemon has no pool of ", to_string(kind.memory()), " memory: ", why);
}

}  // namespace

const DeviceMapper* kind_of_device(std::string_view name) {
  if (name.empty() || name == "cpu") return nullptr;
  const std::string_view prefix = name.substr(0, name.find(':'));
  const std::string_view rest = name.substr(prefix.size());
  const bool well_formed = rest.empty() || (rest.size() > 1 && rest.find_first_not_of("0123456789", 1) == rest.npos);
  for (const DeviceMapper* kind : memory::device_kinds()) {
    if (well_formed && prefix == to_string(kind->memory())) return kind;
  }
  std::string known = "cpu";
  for (const DeviceMapper* kind : memory::device_kinds()) known += cat(" or ", to_string(kind->memory()), ":N");
  fail(Code::invalid_argument, "unknown device ", quote(name), "; use ", known);
}

bool allows_device(const Placement& placement, std::string_view uuid) {
  const DeviceInfo* asked = numbered_device(placement);
  return asked == nullptr || asked->uuid == uuid;
}

std::uint32_t device_pool(const DeviceMapper& kind, const std::vector<wire::Pool>& pools, const Placement& placement) {
  const auto is_of_kind = [&](const wire::Pool& pool) { return static_cast<Memory>(pool.memory) == kind.memory(); };
  if (std::ranges::none_of(pools, is_of_kind)) fail_without_pools(kind);
  const std::vector<DeviceInfo>& visible = kind.visible();
  const DeviceInfo* asked = numbered_device(placement);
  if (asked == nullptr && visible.size() > 1) asked = kind.device_of(placement.stream);
  const std::span<const DeviceInfo> devices = asked != nullptr ? std::span(asked, 1) : std::span(visible);
  // For a pool that is not writable, the daemon says which right is missing.
  for (const bool writable : {true, false}) {
    for (const DeviceInfo& device : devices) {
      const auto pool = std::ranges::find_if(
          pools, [&](const wire::Pool& any) { return any.writable == writable && any.device == device.uuid; });
      if (pool != pools.end()) return pool - pools.begin();
    }
  }
  fail(Code::unsupported, "the daemon has no pool on ", name_of(kind, devices.front()), ", which is ",
       devices.front().uuid, "; add one to its config, or use another GPU");
}

bool lacks_device(const wire::Pool& pool) {
  return pool.device.empty() && memory::devices_for(static_cast<Memory>(pool.memory)) != nullptr;
}

std::string device_of(const Storage& storage) {
  const memory::Device* device = storage.device();
  return device != nullptr ? name_of(device->kind(), device->info()) : "cpu";
}

Placement on_device_of(const Storage& source, Placement placement) {
  if (source.device() == nullptr) return placement;
  const Memory kind = source.device()->kind().memory();
  const bool open = placement.pool.empty() && placement.memory.value_or(kind) == kind &&
                    (placement.device.empty() || placement.device == to_string(kind));
  if (open) placement.device = device_of(source);
  return placement;
}

}  // namespace tensord::detail
