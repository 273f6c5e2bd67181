#include <nlohmann/json.hpp>

#include "cli/report.hpp"

namespace tensord::cli {
namespace {

using Json = nlohmann::ordered_json;

// A script that passed 0 to kill would signal its own process group.
Json pid_or_null(std::int32_t pid) { return pid != 0 ? Json(pid) : Json(); }

Json record(const Status& status) {
  return {{"pid", status.pid},         {"version", status.version}, {"socket", status.socket},
          {"uptime", status.uptime},   {"clients", status.clients}, {"names", status.names},
          {"tickets", status.tickets}, {"waiting", status.waiting}, {"requests", status.requests}};
}

Json record(const PoolInfo& pool) {
  return {{"name", pool.name},
          {"memory", to_string(pool.memory)},
          {"capacity_bytes", pool.capacity_bytes},
          {"reserved_bytes", pool.reserved_bytes},
          {"used_bytes", pool.used_bytes},
          {"buffers", pool.buffers},
          {"pooled_bytes", pool.pooled_bytes},
          {"padding_bytes", pool.padding_bytes},
          {"hits", pool.hits},
          {"misses", pool.misses},
          {"returned", pool.returned},
          {"hit_ratio", pool.hit_ratio}};
}

Json record(const NameDetails& info) {
  return {{"name", info.name},
          {"pool", info.pool},
          {"revision", info.revision},
          {"nbytes", info.nbytes},
          {"tensors", info.tensors},
          {"is_bundle", info.is_bundle},
          {"writable", info.writable},
          {"dtype", info.dtype ? Json(to_string(*info.dtype)) : Json()},
          {"shape", info.dtype ? Json(info.shape) : Json()},
          {"owner", info.owner},
          {"age", info.age},
          {"ttl", info.ttl ? Json(*info.ttl) : Json()},
          {"evictable", info.evictable},
          {"persistent", info.persistent},
          {"resident", info.resident}};
}

Json record(const ClientInfo& client) {
  return {{"id", client.id},
          {"pid", pid_or_null(client.pid)},
          {"uid", client.uid},
          {"user", user_name(client.uid)},
          {"command", client.command},
          {"buffers", client.buffers},
          {"held_bytes", client.held_bytes},
          {"cached_bytes", client.cached_bytes},
          {"age", client.age}};
}

Json record(const HoldingInfo& holding) {
  return {{"name", holding.revision != 0 ? Json(holding.name) : Json()},
          {"revision", holding.revision != 0 ? Json(holding.revision) : Json()},
          {"current", holding.current},
          {"buffers", holding.buffers},
          {"held_bytes", holding.held_bytes},
          {"age", holding.age}};
}

Json record(const TensorInfo& tensor) {
  return {{"key", tensor.key}, {"dtype", to_string(tensor.dtype)}, {"shape", tensor.shape}, {"nbytes", tensor.nbytes}};
}

Json record(const Metrics::Sample& sample) {
  return {{"name", sample.name}, {"labels", sample.labels}, {"value", sample.value}};
}

Json record(const Finding& finding) {
  return {{"check", finding.check},
          {"verdict", to_string(finding.verdict)},
          {"finding", finding.what},
          {"cure", finding.cure.empty() ? Json() : Json(finding.cure)}};
}

template <class Item>
Json record(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(record(item));
  return list;
}

Json record(const Clients& clients) { return record(clients.records); }

Json record(const Shown& details) {
  Json result = record(details.info);
  // Null, since they are not known to be empty.
  result["meta"] = details.info.resident ? Json(details.meta) : Json();
  result["entries"] = details.info.resident ? record(details.entries) : Json();
  result["holders"] = record(details.holders);
  return result;
}

Json record(const Transfer& transfer) {
  return {{"name", transfer.name},
          {"file", transfer.file},
          {"revision", transfer.revision},
          {"tensors", transfer.tensors},
          {"nbytes", transfer.nbytes}};
}

Json record(const Removed& removed) { return Json::object({{"removed", removed.names}}); }

Json record(const Trimmed& trimmed) { return Json::object({{"trimmed_bytes", trimmed.bytes}}); }

Json record(const Stopped& stopped) { return Json::object({{"stopped_pid", stopped.pid}}); }

Json record(const EndDetails& end, const Traffic& traffic, bool receives) {
  Json result{{"id", end.id},   {"client", end.client},       {"pid", pid_or_null(end.pid)},
              {"uid", end.uid}, {"user", user_name(end.uid)}, {"command", end.command},
              {"age", end.age}, {"messages", end.messages},   {"rate", traffic.rates.at(end.id)}};
  if (!receives) return result;
  result.update({{"policy", to_string(end.policy)},
                 {"group", end.group.empty() ? Json() : Json(end.group)},
                 {"depth", end.depth},
                 {"queued", end.queued},
                 {"kept", end.kept},
                 {"dropped", end.dropped}});
  return result;
}

Json record(const Traffic& traffic) {
  const auto records = [&](const std::vector<EndDetails>& ends, bool receive) {
    Json list = Json::array();
    for (const EndDetails& end : ends) list.push_back(record(end, traffic, receive));
    return list;
  };
  Json list = Json::array();
  for (const ChannelDetails& channel : traffic.channels) {
    list.push_back({{"name", channel.name},
                    {"senders", records(channel.senders, false)},
                    {"receivers", records(channel.receivers, true)}});
  }
  return list;
}

Json record(const Overview& overview) {
  return {{"status", record(overview.status)},
          {"pools", record(overview.pools)},
          {"clients", record(overview.clients)},
          {"names", record(overview.names)},
          {"channels", record(overview.traffic)}};
}

Json record(const Metrics& metrics) { return record(metrics.samples()); }

// An indent of -1 gives one line.
std::string dump(const Json& document, int indent) {
  // ASCII is safe on a terminal too. Paths and commands need not be UTF-8; their stray bytes become U+FFFD.
  constexpr bool kAsciiOnly = true;
  return document.dump(indent, ' ', kAsciiOnly, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string to_json(const Report& report) {
  return dump(std::visit([](const auto& content) { return record(content); }, report), 2);
}

std::string to_json(const NameEvent& event) {
  return dump({{"name", event.name}, {"revision", event.revision}, {"removed", event.removed}}, -1);
}

}  // namespace tensord::cli
