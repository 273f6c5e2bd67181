#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "cli/report.hpp"
#include "cli/table.hpp"

namespace tensord::cli {
namespace {

constexpr Table::Align kRight = Table::Align::right;

// "45s", "3m05s", "2h10m", "12d03h".
std::string format_age(double age) {
  const auto seconds = static_cast<std::int64_t>(std::max(age, 0.0));
  const auto two_units = [](std::int64_t count, std::int64_t base, const char* large, const char* small) {
    return cat(count / base, large, count % base < 10 ? "0" : "", count % base, small);
  };
  if (seconds < 60) return cat(seconds, "s");
  if (seconds < 3600) return two_units(seconds, 60, "m", "s");
  if (seconds < 86400) return two_units(seconds / 60, 60, "h", "m");
  return two_units(seconds / 3600, 24, "d", "h");
}

std::string format_shape(const std::vector<std::int64_t>& shape) {
  std::string extents;
  for (const std::int64_t extent : shape) extents += cat(extents.empty() ? "" : ", ", extent);
  return "[" + extents + "]";
}

std::string format_tensors(std::uint64_t count) { return cat(count, count == 1 ? " tensor" : " tensors"); }

std::string format_content(const NameDetails& info) {
  return info.dtype ? cat(to_string(*info.dtype), " ", format_shape(info.shape)) : format_tensors(info.tensors);
}

std::string format_removal(const NameDetails& info) {
  if (info.ttl) return cat("in ", format_age(std::ceil(*info.ttl)), info.evictable ? ", evictable" : "");
  return info.evictable ? "evictable" : "-";
}

std::string format_place(const NameDetails& info) {
  return cat(info.resident ? "memory" : "disk", info.persistent ? ", persistent" : "");
}

std::string format_hit_ratio(const PoolInfo& pool) {
  return pool.hits + pool.misses == 0 ? "-" : cat(std::lround(pool.hit_ratio * 100), "%");
}

std::string facts(std::initializer_list<std::pair<const char*, std::string>> pairs) {
  Table table({{""}, {""}});
  for (const auto& [label, value] : pairs) table.add({label, value});
  return table.text();
}

std::string describe(const Status& status) {
  return facts({{"pid", cat(status.pid)},
                {"version", status.version},
                {"socket", status.socket},
                {"uptime", format_age(status.uptime)},
                {"clients", cat(status.clients)},
                {"names", cat(status.names)},
                {"tickets", cat(status.tickets)},
                {"waiting", cat(status.waiting)},
                {"requests", cat(status.requests)}});
}

std::string describe(const std::vector<PoolInfo>& pools) {
  Table table({{"POOL"},
               {"MEMORY"},
               {"CAPACITY", kRight},
               {"RESERVED", kRight},
               {"USED", kRight},
               {"POOLED", kRight},
               {"BUFFERS", kRight},
               {"HIT RATIO", kRight}});
  for (const PoolInfo& pool : pools) {
    table.add({pool.name, std::string(to_string(pool.memory)), format_bytes(pool.capacity_bytes),
               format_bytes(pool.reserved_bytes), format_bytes(pool.used_bytes), format_bytes(pool.pooled_bytes),
               cat(pool.buffers), format_hit_ratio(pool)});
  }
  return table.text();
}

std::string describe(const std::vector<NameDetails>& names) {
  Table table({{"NAME"},
               {"SIZE", kRight},
               {"CONTENT"},
               {"POOL"},
               {"REV", kRight},
               {"OWNER"},
               {"AGE", kRight},
               {"EXPIRES"},
               {"WHERE"}});
  for (const NameDetails& info : names) {
    table.add({info.name, format_bytes(info.nbytes), format_content(info), info.pool, cat(info.revision),
               user_name(info.owner), format_age(info.age), format_removal(info), format_place(info)});
  }
  return table.text();
}

std::string describe(const std::vector<ProcessInfo>& processes) {
  Table table({{"PID", kRight},
               {"USER"},
               {"CLIENTS", kRight},
               {"BUFFERS", kRight},
               {"HELD", kRight},
               {"CACHED", kRight},
               {"AGE", kRight},
               {"COMMAND"}});
  for (const ProcessInfo& process : processes) {
    table.add({process.pid == 0 ? "-" : cat(process.pid), user_name(process.uid), cat(process.clients),
               cat(process.buffers), format_bytes(process.held_bytes), format_bytes(process.cached_bytes),
               format_age(process.age), process.command.empty() ? "-" : process.command});
  }
  return table.text();
}

std::string describe(const Clients& clients) { return describe(clients.processes); }

std::string describe(const std::vector<HoldingInfo>& holdings) {
  Table table({{"NAME"}, {"REV", kRight}, {"STATE"}, {"BUFFERS", kRight}, {"HELD", kRight}, {"AGE", kRight}});
  for (const HoldingInfo& holding : holdings) {
    const bool is_named = holding.revision != 0;
    table.add({is_named ? holding.name : "-", is_named ? cat(holding.revision) : "-",
               !is_named         ? "unnamed"
               : holding.current ? "current"
                                 : "outdated",
               cat(holding.buffers), format_bytes(holding.held_bytes), format_age(holding.age)});
  }
  return table.text();
}

std::string describe(const Meta& meta) {
  Table table({{"META"}, {"VALUE"}});
  for (const auto& [key, value] : meta) table.add({key, value});
  return table.text();
}

std::string describe(const std::vector<TensorInfo>& tensors) {
  Table table({{"TENSOR"}, {"DTYPE"}, {"SHAPE"}, {"SIZE", kRight}});
  for (const TensorInfo& tensor : tensors) {
    table.add(
        {tensor.key, std::string(to_string(tensor.dtype)), format_shape(tensor.shape), format_bytes(tensor.nbytes)});
  }
  return table.text();
}

std::string describe(const Shown& details) {
  const auto& [info, meta, entries, holders] = details;
  std::string text = facts({{"name", info.name},
                            {"content", format_content(info)},
                            {"size", format_bytes(info.nbytes)},
                            {"pool", info.pool},
                            {"revision", cat(info.revision)},
                            {"writable", info.writable ? "yes" : "no"},
                            {"owner", user_name(info.owner)},
                            {"age", format_age(info.age)},
                            {"expires", format_removal(info)},
                            {"where", format_place(info)},
                            {"holders", cat(holders.processes.size())}});
  if (!info.resident) text += "\nIts meta and tensors are shown once a get has brought it back into memory.\n";
  // The tensors come last, since a checkpoint has hundreds.
  if (!holders.processes.empty()) text += "\n" + describe(holders);
  if (!meta.empty()) text += "\n" + describe(meta);
  if (info.is_bundle && !entries.empty()) text += "\n" + describe(entries);
  return text;
}

std::string describe(const Transfer& transfer) {
  const std::string content = cat(format_tensors(transfer.tensors), ", ", format_bytes(transfer.nbytes));
  if (transfer.direction == Transfer::Direction::stored) {
    return cat("Stored ", quote(transfer.name), ": ", content, ", revision ", transfer.revision, "\n");
  }
  return cat("Saved ", quote(transfer.name), " to ", quote(transfer.file), ": ", content, ", revision ",
             transfer.revision, "\n");
}

std::string describe(const Removed& removed) {
  std::string text;
  for (const std::string& name : removed.names) text += cat("Removed ", quote(name), "\n");
  return text;
}

std::string describe(const Trimmed& trimmed) {
  return cat("Returned ", format_bytes(trimmed.bytes), " to the system\n");
}

std::string describe(const Stopped& stopped) { return cat("Stopped the daemon, pid ", stopped.pid, "\n"); }

std::string format_rate(const Traffic& traffic, const EndInfo& end) {
  const auto rate = traffic.rates.find(end.id);
  if (rate == traffic.rates.end()) return "-";
  const std::int64_t tenths = std::llround(rate->second * 10);
  return tenths >= 1000 ? cat(std::llround(rate->second)) : cat(tenths / 10, ".", tenths % 10);
}

std::string describe(const Traffic& traffic) {
  Table table({{"CHANNEL"},
               {"END"},
               {"PID", kRight},
               {"USER"},
               {"MESSAGES", kRight},
               {"PER SEC", kRight},
               {"QUEUED", kRight},
               {"KEPT", kRight},
               {"DROPPED", kRight},
               {"COMMAND"}});
  for (const ChannelDetails& channel : traffic.channels) {
    const auto add = [&](const EndDetails& end, bool receives) {
      const auto if_receives = [receives](const std::string& text) { return receives ? text : "-"; };
      const std::string kind = end.group.empty() ? std::string(to_string(end.policy)) : "in " + end.group;
      const std::string& script = traffic.scripts.at(end.pid);
      const std::string& command = script.empty() ? end.command : script;
      table.add({channel.name, receives ? kind : "sender", end.pid == 0 ? "-" : cat(end.pid), user_name(end.uid),
                 cat(end.messages), format_rate(traffic, end), if_receives(cat(end.queued, "/", end.depth)),
                 if_receives(cat(end.kept)), if_receives(cat(end.dropped)), command.empty() ? "-" : command});
    };
    for (const EndDetails& end : channel.senders) add(end, false);
    for (const EndDetails& end : channel.receivers) add(end, true);
  }
  return table.text();
}

std::string describe(const Overview& overview) { return to_text(overview, SIZE_MAX); }

std::string describe(const Metrics& metrics) { return metrics.text; }

std::string describe(const std::vector<Finding>& findings) {
  Table table({{""}, {""}, {""}});
  for (const Finding& finding : findings) {
    table.add({finding.check, to_string(finding.verdict), finding.what});
    if (!finding.cure.empty()) table.add({"", "", "-> " + finding.cure});
  }
  return table.text();
}

std::size_t count_lines(std::string_view text) { return std::ranges::count(text, '\n'); }

// The heading of a table of `size` rows, and `share` lines below it.
std::string shorten(const std::string& table, std::size_t size, std::size_t share) {
  if (share == size) return table;
  std::size_t end = table.find('\n') + 1;
  if (share == 0) return table.substr(0, end);
  for (std::size_t row = 1; row < share; ++row) end = table.find('\n', end) + 1;
  return cat(table.substr(0, end), "and ", size - share + 1, " more\n");
}

}  // namespace

std::string to_text(const Overview& overview, std::size_t rows) {
  const Status& status = overview.status;
  std::string text = cat("tensord ", printable(status.version), ", pid ", status.pid, ", up ",
                         format_age(status.uptime), ": ", status.clients, " clients, ", status.names, " names, ",
                         status.tickets, " tickets, ", status.waiting, " waiting\n\n", describe(overview.pools));
  const auto first = [rows](const auto& items) {
    return std::vector(items.begin(), items.begin() + static_cast<std::ptrdiff_t>(std::min(rows, items.size())));
  };
  const std::array tables{describe(first(overview.clients.processes)), describe(first(overview.names)),
                          describe(overview.traffic)};
  const std::array sizes{overview.clients.processes.size(), overview.names.size(), count_lines(tables[2]) - 1};

  // Each table takes an empty line and a heading. The rest goes round, so that a short one leaves its share to the
  // others.
  std::size_t left = rows - std::min(rows, count_lines(text) + 2 * tables.size());
  std::array<std::size_t, 3> shares{};
  while (left > 0 && shares != sizes) {
    for (std::size_t index = 0; index < shares.size(); ++index) {
      if (left == 0 || shares.at(index) == sizes.at(index)) continue;
      ++shares.at(index);
      --left;
    }
  }
  for (std::size_t index = 0; index < tables.size(); ++index) {
    text += "\n" + shorten(tables.at(index), sizes.at(index), shares.at(index));
  }
  return text;
}

std::string to_text(const NameEvent& event) {
  return cat(event.removed ? "removed  " : "put      ", event.revision, "  ", printable(event.name), "\n");
}

std::string to_text(const Report& report) {
  return std::visit([](const auto& content) { return describe(content); }, report);
}

}  // namespace tensord::cli
