// The client's reports, as the records that tensorctl prints in JSON.

#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;

template <class... Fields>
nb::dict record(const Fields&... fields) {
  nb::dict dict;
  ((dict[fields.first] = fields.second), ...);
  return dict;
}
#define FIELD(name) std::pair(#name, info.name)

auto pid_field(std::int32_t pid) { return std::pair("pid", pid != 0 ? nb::cast(pid) : nb::none()); }

nb::dict to_record(const PoolInfo& info) {
  return record(FIELD(name), std::pair("memory", to_string(info.memory)), FIELD(capacity_bytes), FIELD(reserved_bytes),
                FIELD(used_bytes), FIELD(buffers), FIELD(pooled_bytes), FIELD(padding_bytes), FIELD(hits),
                FIELD(misses), FIELD(returned), FIELD(hit_ratio));
}

nb::dict to_record(const NameDetails& info) {
  return record(FIELD(name), FIELD(pool), FIELD(revision), FIELD(nbytes), FIELD(tensors), FIELD(is_bundle),
                FIELD(writable), std::pair("dtype", info.dtype ? nb::cast(to_string(*info.dtype)) : nb::none()),
                std::pair("shape", info.dtype ? nb::cast(info.shape) : nb::none()), FIELD(owner), FIELD(age),
                std::pair("ttl", info.ttl ? nb::cast(*info.ttl) : nb::none()), FIELD(evictable), FIELD(persistent),
                FIELD(resident));
}

nb::dict to_record(const ClientInfo& info) {
  return record(FIELD(id), pid_field(info.pid), FIELD(uid), FIELD(command), FIELD(buffers), FIELD(held_bytes),
                FIELD(cached_bytes), FIELD(age));
}

nb::dict to_record(const HoldingInfo& info) {
  const bool is_named = info.revision != 0;
  return record(std::pair("name", is_named ? nb::cast(info.name) : nb::none()),
                std::pair("revision", is_named ? nb::cast(info.revision) : nb::none()), FIELD(current), FIELD(buffers),
                FIELD(held_bytes), FIELD(age));
}

nb::dict to_record(const Status& info) {
  return record(FIELD(pid), FIELD(version),
                std::pair("socket", nb::steal(PyUnicode_DecodeFSDefault(info.socket.c_str()))), FIELD(uptime),
                FIELD(clients), FIELD(names), FIELD(tickets), FIELD(waiting), FIELD(requests));
}

nb::dict to_record(const ChannelDetails& channel) {
  nb::list senders;
  nb::list receivers;
  const auto of_end = [](const EndInfo& info) {
    return record(FIELD(id), FIELD(client), pid_field(info.pid), FIELD(uid), FIELD(command), FIELD(age),
                  FIELD(messages));
  };
  for (const EndInfo& info : channel.senders) senders.append(of_end(info));
  for (const EndDetails& info : channel.receivers) {
    nb::dict end = of_end(info);
    end.update(
        record(std::pair("policy", to_string(info.policy)), FIELD(depth), FIELD(queued), FIELD(kept), FIELD(dropped)));
    end["group"] = info.group.empty() ? nb::none() : nb::cast(info.group);
    receivers.append(end);
  }
  return record(std::pair("name", channel.name), std::pair("senders", senders), std::pair("receivers", receivers));
}

#undef FIELD

template <class Ask>
nb::list records(const Ask& ask) {
  nb::list list;
  for (const auto& info : without_gil(ask)) list.append(to_record(info));
  return list;
}

}  // namespace

void bind_reports(nb::class_<Client>& type) {
  type.def("pools", [](const Client& client) { return records([&] { return client.pools(); }); })
      .def(
          "list",
          [](const Client& client, nb::handle prefix) {
            return records([&, text = text_argument(prefix, "a prefix")] { return client.list_details(text); });
          },
          "prefix"_a.none())
      .def("clients", [](const Client& client,
                         const std::string& holding) { return records([&] { return client.clients(holding); }); })
      .def(
          "info",
          [](const Client& client, nb::handle name) {
            return to_record(without_gil([&, text = text_argument(name, "a name")] { return client.details(text); }));
          },
          "name"_a.none())
      .def("holdings",
           [](const Client& client, std::int32_t pid) { return records([&] { return client.holdings(pid); }); })
      .def("channels", [](const Client& client) { return records([&] { return client.channel_details(); }); })
      .def("metrics", [](const Client& client) { return without_gil([&] { return client.metrics(); }); })
      .def("status", [](const Client& client) { return to_record(without_gil([&] { return client.status(); })); })
      .def("trim", [](const Client& client, const std::string& pool) {
        return without_gil([&] { return client.trim(pool); });
      });
}

}  // namespace tensord::python
