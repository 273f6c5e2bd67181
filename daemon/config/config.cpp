#include "daemon/config/config.hpp"

#include <sys/un.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "daemon/config/config_text.hpp"
#include "daemon/config/setting.hpp"
#include "shared/ledger.hpp"
#include "wire/limits.hpp"

namespace tensord::daemon {
namespace {

constexpr std::size_t kLongestPoolName = 64;
constexpr std::size_t kLongestSocket = sizeof(sockaddr_un::sun_path) - 1;
constexpr std::chrono::milliseconds kLongestSpin(10);
constexpr std::uint64_t kLeastQueuedBytes = 2 * wire::kMaxReplyBytes;

constexpr auto kTopKeys =
    std::to_array<std::string_view>({"socket", "log_level", "linger", "spin", "metrics", "limits", "pool"});
constexpr auto kLimitKeys =
    std::to_array<std::string_view>({"connections", "descriptors", "unread_descriptors", "names", "tickets", "holds",
                                     "waits", "stored_bytes", "queued_bytes"});
constexpr auto kPoolKeys = std::to_array<std::string_view>({"memory", "capacity", "writers", "readers", "quota",
                                                            "prefixes", "readers_may_block", "backing", "huge_pages",
                                                            "heap", "device", "disk", "disk_capacity", "disk_quota"});
// The keys that only one kind of memory has.
constexpr auto kKindKeys = std::to_array<std::pair<std::string_view, Memory>>({{"backing", Memory::shm},
                                                                               {"huge_pages", Memory::shm},
                                                                               {"heap", Memory::dma},
                                                                               {"device", Memory::cuda},
                                                                               {"disk", Memory::shm},
                                                                               {"disk_capacity", Memory::shm},
                                                                               {"disk_quota", Memory::shm}});

PoolSettings default_pool(std::string_view name, std::uint64_t memory_limit) {
  return {.pool = {.name = std::string(name), .capacity = memory_limit / 2}};
}

bool is_pool_name(std::string_view name) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '-' ||
           c == '.';
  };
  return !name.empty() && name.size() <= kLongestPoolName && std::all_of(name.begin(), name.end(), allowed);
}

std::string read_device(const Setting& setting) {
  constexpr std::string_view kExample = R"("cuda:0", or a UUID from nvidia-smi -L such as "GPU-8a5e...")";
  const std::string& text = setting.string(kExample);
  const bool numbered = text.starts_with("cuda:") && text.size() > 5 && text.size() < 10 &&
                        text.find_first_not_of("0123456789", 5) == std::string::npos;
  if (numbered || text.starts_with("GPU-")) return text;
  if (text == "cuda") return "cuda:0";
  // The driver gives the UUID of a MIG instance as it does a GPU's.
  if (text.starts_with("MIG-")) return "GPU" + text.substr(3);
  setting.refuse(cat(quote(text), " is not a GPU; write ", kExample));
}

std::string read_heap(const Setting& setting) {
  constexpr std::string_view kExample = R"(a name in /dev/dma_heap such as "system", or "udmabuf")";
  const std::string& text = setting.string(kExample);
  std::string_view heap = text;
  if (constexpr std::string_view kFolder = "/dev/dma_heap/"; heap.starts_with(kFolder))
    heap.remove_prefix(kFolder.size());
  if (heap == "/dev/udmabuf") heap = "udmabuf";
  if (heap.empty() || heap.starts_with('.') || heap.find('/') != std::string_view::npos)
    setting.refuse(cat(quote(text), " is not a heap; write ", kExample));
  return std::string(heap);
}

std::string read_disk(const Setting& setting, const std::vector<PoolSettings>& other_pools) {
  constexpr std::string_view kExample = R"(a folder such as "/var/lib/tensord/default")";
  const std::string& text = setting.string(kExample);
  if (!text.starts_with('/') || text.find('\0') != std::string::npos)
    setting.refuse(cat(quote(text), " is not an absolute path; write ", kExample));
  const std::string folder = (std::filesystem::path(text) / "").lexically_normal().parent_path();
  for (const PoolSettings& other : other_pools) {
    if (other.disk.folder == folder)
      setting.refuse(cat("pool ", quote(other.pool.name), " has that folder already; give each pool its own"));
  }
  return folder;
}

std::string read_disk_size(const Setting& setting) {
  std::ignore = setting.size(kMaxBytes);
  return setting.string_or_number("a size");
}

void check_disk_keys(const Setting& table, const PoolSettings& settings) {
  for (const Setting& setting : table.members()) {
    if (!setting.key().starts_with("disk")) continue;
    // Their size cannot be sealed, so any writer could crash the daemon while that copies them.
    if (settings.backing == Backing::posix)
      setting.refuse(R"(a pool with backing = "posix" cannot have a disk; remove one of the two)");
    if (settings.disk.folder.empty() && !can_have_default_disk(settings))
      setting.refuse(R"(the pool has no disk; add a line such as disk = "/var/lib/tensord/cache")");
  }
}

void refuse_keys_of_other_kinds(const Setting& table, Memory memory) {
  for (const Setting& setting : table.members()) {
    for (const auto& [key, kind] : kKindKeys) {
      if (key != setting.key() || kind == memory) continue;
      setting.refuse(cat("a pool of ", to_string(memory), " memory has no such key; remove it, or write memory = \"",
                         to_string(kind), "\""));
    }
  }
}

std::vector<std::string> read_prefixes(const Setting& setting, const std::vector<PoolSettings>& other_pools) {
  std::vector<std::string> prefixes;
  for (const Setting& element : setting.elements()) {
    const std::string& prefix = element.string(R"(a prefix such as "models/")");
    if (prefix.empty()) element.refuse(R"(an empty prefix would claim every name; write one such as "models/")");
    if (prefix.size() > wire::kMaxNameBytes) {
      element.refuse(cat("the prefix is longer than any name; write at most ", wire::kMaxNameBytes, " bytes"));
    }
    for (const PoolSettings& other : other_pools) {
      for (const std::string& taken : other.pool.prefixes) {
        if (!prefix.starts_with(taken) && !taken.starts_with(prefix)) continue;
        element.refuse(cat(quote(prefix), " overlaps ", quote(taken), " of pool ", quote(other.pool.name),
                           "; a name can belong to one pool only, so change one of them"));
      }
    }
    if (std::find(prefixes.begin(), prefixes.end(), prefix) == prefixes.end()) prefixes.push_back(prefix);
  }
  return prefixes;
}

[[noreturn]] void refuse_pool_key(const Setting& setting, std::string_view pool) {
  if (is_among(setting.key(), kLimitKeys))
    setting.refuse("this is a limit for each user; move it under a line [limits]");
  if (is_among(setting.key(), kTopKeys))
    setting.refuse("not a key of a pool; move it above the first [pool.NAME] line");
  if (setting.is_table()) {
    setting.refuse(
        cat("pools do not nest; write a name with a dot as [pool.\"", pool, ".", printable(setting.key()), "\"]"));
  }
  setting.refuse("unknown key; " + suggestion(setting.key(), kPoolKeys));
}

PoolSettings read_pool(const Setting& table, std::uint64_t memory_limit, const std::vector<PoolSettings>& other_pools) {
  if (!table.is_table()) table.refuse("not a pool; put a pool's keys under a line such as [pool.default]");
  if (!is_pool_name(table.key())) {
    table.refuse(cat("not a valid pool name; use 1 to ", kLongestPoolName, " letters, digits, '_', '-' or '.'"));
  }
  PoolSettings settings = default_pool(table.key(), memory_limit);
  broker::PoolConfig& pool = settings.pool;
  std::optional<Setting> quota;  // Read last, since it may be a share of the capacity.
  for (const Setting& setting : table.members()) {
    const std::string_view key = setting.key();
    if (key == "memory") {
      pool.memory = parse_memory(setting.choice({"shm", "dma", "cuda"}));
    } else if (key == "capacity") {
      pool.capacity = setting.size(memory_limit);
      settings.gpu.capacity = setting.string_or_number("a size");
    } else if (key == "writers") {
      pool.writers = setting.principals();
    } else if (key == "readers") {
      pool.readers = setting.principals();
    } else if (key == "quota") {
      quota = setting;
    } else if (key == "prefixes") {
      pool.prefixes = read_prefixes(setting, other_pools);
    } else if (key == "readers_may_block") {
      pool.readers_may_block = setting.boolean();
    } else if (key == "backing") {
      settings.backing = setting.choice({"memfd", "posix"}) == "posix" ? Backing::posix : Backing::memfd;
    } else if (key == "huge_pages") {
      settings.huge_pages = setting.boolean();
    } else if (key == "heap") {
      settings.heap = read_heap(setting);
    } else if (key == "device") {
      settings.gpu.device = read_device(setting);
    } else if (key == "disk") {
      settings.disk.folder = read_disk(setting, other_pools);
    } else if (key == "disk_capacity") {
      settings.disk.capacity = read_disk_size(setting);
    } else if (key == "disk_quota") {
      settings.disk.quota = read_disk_size(setting);
    } else {
      refuse_pool_key(setting, pool.name);
    }
  }
  refuse_keys_of_other_kinds(table, pool.memory);
  check_disk_keys(table, settings);
  if (quota) {
    pool.quota = quota->size(pool.capacity);
    settings.gpu.quota = quota->string_or_number("a size");
  }
  return settings;
}

std::vector<PoolSettings> read_pools(const Setting& setting, std::uint64_t memory_limit) {
  if (!setting.is_table()) setting.refuse("not a table of pools; start each pool with a line such as [pool.default]");
  std::vector<PoolSettings> pools;
  for (const Setting& table : setting.members()) {
    if (pools.size() == shared::kMaxPools) table.refuse(cat("too many pools; keep at most ", shared::kMaxPools));
    pools.push_back(read_pool(table, memory_limit, pools));
  }
  return pools;
}

broker::UserLimits read_limits(const Setting& table, std::uint64_t memory_limit) {
  if (!table.is_table()) table.refuse("not a table; put the limits under a line [limits]");
  broker::UserLimits limits;
  for (const Setting& setting : table.members()) {
    const std::string_view key = setting.key();
    if (key == "connections") {
      limits.connections = setting.count();
    } else if (key == "descriptors") {
      limits.descriptors = setting.count();
    } else if (key == "unread_descriptors") {
      limits.unread_descriptors = setting.count();
    } else if (key == "names") {
      limits.names = setting.count();
    } else if (key == "tickets") {
      limits.tickets = setting.count();
    } else if (key == "holds") {
      limits.holds = setting.count();
    } else if (key == "waits") {
      limits.waits = setting.count();
    } else if (key == "stored_bytes") {
      limits.stored_bytes = setting.size(memory_limit);
    } else if (key == "queued_bytes") {
      limits.queued_bytes = setting.size(memory_limit);
      if (limits.queued_bytes < kLeastQueuedBytes) {
        setting.refuse(
            cat("it is too small for the largest reply; write at least \"", format_bytes(kLeastQueuedBytes), "\""));
      }
    } else if (is_among(key, kTopKeys)) {
      setting.refuse("not a limit; move it above the first line in brackets");
    } else if (is_among(key, kPoolKeys)) {
      setting.refuse("this is a key of a pool; move it under a line such as [pool.default]");
    } else {
      setting.refuse("unknown key; " + suggestion(key, kLimitKeys));
    }
  }
  return limits;
}

std::string read_socket(const Setting& setting) {
  constexpr std::string_view kExample = R"(a path such as "/run/tensord/tensord.sock")";
  const std::string& path = setting.string(kExample);
  if (!path.starts_with('/')) setting.refuse(cat(quote(path), " is not an absolute path; write ", kExample));
  if (path.ends_with('/')) setting.refuse(cat(quote(path), " is a folder; write ", kExample));
  if (path.size() > kLongestSocket) {
    setting.refuse(cat("the path is too long for a socket; write at most ", kLongestSocket, " bytes"));
  }
  return path;
}

}  // namespace

Config default_config(std::uint64_t memory_limit) {
  return {.pools = {default_pool("default", memory_limit)}, .add_device_pools = true};
}

Config read_config(const std::string& path, std::uint64_t memory_limit) {
  const std::string file = printable(path);
  Config config{.text = read_config_text(path)};
  const toml::table document = parse_toml(file, config.text);
  for (const Setting& setting : Setting(file, document).members()) {
    const std::string_view key = setting.key();
    if (key == "socket") {
      config.socket = read_socket(setting);
    } else if (key == "log_level") {
      config.log_level = setting.choice({"debug", "info", "warning", "error"});
    } else if (key == "linger") {
      config.linger = setting.duration();
      if (config.linger.count() == 0) setting.refuse(R"(it is not above zero; write a time such as "30s")");
    } else if (key == "spin") {
      config.spin = setting.duration();
      if (config.spin > kLongestSpin) {
        setting.refuse(
            cat("it is too long; write at most \"", kLongestSpin.count(), "ms\" (a bare number is seconds)"));
      }
    } else if (key == "metrics") {
      config.metrics = setting.address();
    } else if (key == "limits") {
      config.limits = read_limits(setting, memory_limit);
    } else if (is_among(key, kLimitKeys)) {
      setting.refuse("this is a limit for each user; move it under a line [limits]");
    } else if (key == "pool") {
      config.pools = read_pools(setting, memory_limit);
    } else if (is_among(key, kPoolKeys)) {
      setting.refuse("this is a key of a pool; move it under a line such as [pool.default]");
    } else {
      setting.refuse("unknown key; " + suggestion(key, kTopKeys));
    }
  }
  config.add_device_pools = config.pools.empty();
  if (config.pools.empty()) config.pools = default_config(memory_limit).pools;
  return config;
}

}  // namespace tensord::daemon
