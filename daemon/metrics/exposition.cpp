#include "daemon/metrics/exposition.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"
#include "base/version.hpp"

namespace tensord::daemon {
namespace {

using broker::MetricsSnapshot;

std::string label(std::string_view name, std::string_view value) {
  std::string text = cat(name, "=\"");
  for (const char letter : printable(value)) {
    if (letter == '"' || letter == '\\') text += '\\';
    text += letter;
  }
  return text + '"';
}

class Exposition {
 public:
  // The samples that follow belong to it. It is a counter if its name says so.
  void family(std::string_view name, std::string_view help) {
    name_ = cat("tensord_", name);
    heading_ =
        cat("# HELP ", name_, " ", help, "\n# TYPE ", name_, name.ends_with("_total") ? " counter\n" : " gauge\n");
  }
  void sample(std::string_view labels, std::uint64_t value) {
    text_ += cat(std::exchange(heading_, {}), name_, labels.empty() ? "" : cat("{", labels, "}"), " ", value, "\n");
  }
  void single(std::string_view name, std::string_view help, std::uint64_t value) {
    family(name, help);
    sample("", value);
  }
  std::string take() { return std::move(text_); }

 private:
  std::string text_;
  std::string name_;
  std::string heading_;
};

void add_totals(Exposition& out, const MetricsSnapshot& snapshot) {
  out.single("clients", "Clients, with the one that asks.", snapshot.clients);
  out.single("names", "Names in all pools.", snapshot.names);
  out.single("names_only_on_disk", "Those of them that are not in memory.", snapshot.names_only_on_disk);
  out.single("tickets", "Tickets that can still be claimed.", snapshot.tickets);
  out.single("waiting_calls", "Calls that wait for a name, for room or for other holders.", snapshot.waiting);
  out.single("requests_total", "Requests served.", snapshot.requests);
  out.single("names_expired_total", "Names removed at the end of their ttl.", snapshot.names_expired);
  out.single("descriptors", "Descriptors kept for segments, clients and channels.", snapshot.descriptors);
  out.single("descriptors_limit", "The budget for those.", snapshot.descriptor_budget);
}

void add_pools(Exposition& out, const std::vector<MetricsSnapshot::Pool>& pools) {
  using Record = wire::PoolRecord;
  const auto labels = [](const MetricsSnapshot::Pool& pool) {
    return cat(label("pool", pool.record.name), ",",
               label("memory", to_string(static_cast<Memory>(pool.record.memory))));
  };
  const auto add = [&](std::string_view name, std::string_view help, std::uint64_t Record::*field) {
    out.family(name, help);
    for (const MetricsSnapshot::Pool& pool : pools) out.sample(labels(pool), pool.record.*field);
  };
  add("pool_capacity_bytes", "The most that the pool takes from the system.", &Record::capacity_bytes);
  add("pool_reserved_bytes", "Taken from the system: used, pooled and padding.", &Record::reserved_bytes);
  add("pool_used_bytes", "Held by someone.", &Record::used_bytes);
  add("pool_pooled_bytes", "Kept for reuse, by the daemon or by clients.", &Record::pooled_bytes);
  add("pool_padding_bytes", "Lost to rounding.", &Record::padding_bytes);
  add("pool_buffers", "Buffers held by someone.", &Record::buffers);
  add("pool_hits_total", "Allocations served without new system memory.", &Record::hits);
  add("pool_misses_total", "Allocations that took new system memory.", &Record::misses);
  out.family("pool_evictions_total", "Names taken out of memory to make room.");
  for (const MetricsSnapshot::Pool& pool : pools) out.sample(labels(pool), pool.evictions);
  out.family("pool_quota_bytes", "The most that one user may be charged.");
  for (const MetricsSnapshot::Pool& pool : pools) {
    if (pool.quota) out.sample(labels(pool), *pool.quota);
  }
  out.family("pool_charged_bytes", "What counts against a user's quota.");
  for (const MetricsSnapshot::Pool& pool : pools) {
    for (const auto& [uid, bytes] : pool.charged) out.sample(cat(labels(pool), ",", label("uid", cat(uid))), bytes);
  }
}

void add_disks(Exposition& out, const std::vector<MetricsSnapshot::Pool>& pools) {
  using Disk = MetricsSnapshot::Disk;
  const auto add = [&](std::string_view name, std::string_view help, auto Disk::*field) {
    out.family(name, help);
    for (const MetricsSnapshot::Pool& pool : pools) {
      const std::optional<std::uint64_t> value =
          pool.disk ? std::optional<std::uint64_t>(*pool.disk.*field) : std::nullopt;
      if (value) out.sample(label("pool", pool.record.name), *value);
    }
  };
  add("disk_up", "1 if the pool's disk is open and answers.", &Disk::works);
  add("disk_capacity_bytes", "The most that the pool keeps on its disk.", &Disk::capacity);
  add("disk_used_bytes", "What it keeps there.", &Disk::bytes);
  add("disk_names", "Names with a copy on the disk, in memory too or not.", &Disk::names);
  add("disk_persistent_names", "Those of them that persist.", &Disk::persistent_names);
  add("disk_writes_total", "Values written to the disk.", &Disk::writes);
  add("disk_reads_total", "Values brought back into memory.", &Disk::reads);
  add("disk_drops_total", "Copies dropped for room, for damage or at the end of their ttl.", &Disk::drops);
  add("disk_quota_bytes", "The most that one user may keep on the disk.", &Disk::quota);
  out.family("disk_charged_bytes", "What counts against a user's disk_quota.");
  for (const MetricsSnapshot::Pool& pool : pools) {
    if (!pool.disk) continue;
    for (const auto& [uid, bytes] : pool.disk->charged)
      out.sample(cat(label("pool", pool.record.name), ",", label("uid", cat(uid))), bytes);
  }
}

void add_users(Exposition& out, const std::vector<MetricsSnapshot::User>& users,
               const std::map<broker::Uid, DaemonMetrics::User>& accounts) {
  struct Row {
    std::string labels;
    std::uint64_t usage;
    std::optional<std::uint64_t> limit;
  };
  std::vector<Row> rows;
  for (const MetricsSnapshot::User& user : users) {
    const auto add = [&](std::string_view key, std::uint64_t usage, std::optional<std::uint64_t> limit,
                         bool exempt = false) {
      rows.push_back(
          {cat(label("uid", cat(user.uid)), ",", label("limit", key)), usage, exempt ? std::nullopt : limit});
    };
    const auto found = accounts.find(user.uid);
    const DaemonMetrics::User account = found == accounts.end() ? DaemonMetrics::User() : found->second;
    const broker::UserLimits& limits = user.limits;
    add("connections", account.connections, limits.connections, user.trusted);
    add("descriptors", user.descriptors, limits.descriptors, user.trusted);
    add("unread_descriptors", account.unread_descriptors, limits.unread_descriptors, user.trusted);
    add("names", user.usage.names, limits.names);
    add("tickets", user.usage.tickets, limits.tickets);
    add("holds", user.usage.holds, limits.holds);
    add("waits", user.waits, limits.waits);
    add("stored_bytes", user.stored_bytes, limits.stored_bytes);
    add("queued_bytes", account.queued_bytes, limits.queued_bytes);
  }
  out.family("user_usage", "What a user has, by the key in the config's [limits].");
  for (const Row& row : rows) out.sample(row.labels, row.usage);
  out.family("user_limit", "What a user may have.");
  for (const Row& row : rows) {
    if (row.limit) out.sample(row.labels, *row.limit);
  }
}

// By end, because a sum over a channel would fall when an end leaves.
void add_channels(Exposition& out, const wire::Channels& channels) {
  using Record = wire::EndRecord;
  const auto add = [&](std::string_view name, std::string_view help, bool receiver, std::uint64_t Record::*field) {
    out.family(name, help);
    for (const Record& end : channels.ends) {
      if (end.receiver == receiver)
        out.sample(cat(label("channel", end.channel), ",", label("end", cat(end.end))), end.*field);
    }
  };
  add("channel_sent_total", "Messages that a sender has sent.", false, &Record::messages);
  add("channel_received_total", "Messages that a receiver has received.", true, &Record::messages);
  add("channel_dropped_total", "Messages that a receiver has missed.", true, &Record::dropped);
  add("channel_queued_messages", "Messages that wait for a receiver.", true, &Record::queued);
}

}  // namespace

std::string render_metrics(const MetricsSnapshot& snapshot, const DaemonMetrics& daemon) {
  Exposition out;
  out.family("build_info", "The daemon's release.");
  out.sample(label("version", release_version()), 1);
  out.single("uptime_seconds", "Since this process started to serve.", daemon.uptime / kSecond);
  out.single("survives_restart", "1 if systemd or the keeper keeps the contents for a next daemon.",
             daemon.survives_restart ? 1 : 0);
  out.single("config_reload_failed", "1 if the last reload was refused, so that the file is not what is in force.",
             daemon.reload_failed ? 1 : 0);
  if (daemon.memory_headroom) {
    out.single("memory_headroom_bytes", "The host memory that the machine and the daemon's cgroups leave for pools.",
               *daemon.memory_headroom);
  }
  add_totals(out, snapshot);
  add_pools(out, snapshot.pools);
  add_disks(out, snapshot.pools);
  add_users(out, snapshot.users, daemon.users);
  add_channels(out, snapshot.channels);
  return out.take();
}

}  // namespace tensord::daemon
