// What tensord.Client wraps. Its defaults, types and documentation are in _client.py.

#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "connection/client_state.hpp"
#include "storage/outgoing.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;
using Class = nb::class_<Client>;

// (pool, memory, device, stream, timeout)
Placement placement_of(const nb::tuple& where) {
  return placement_argument(where[0], where[1], where[2], where[3], where[4]);
}

std::string name_of(nb::handle name) { return text_argument(name, "a name"); }
std::string path_of(const nb::bytes& path) { return {path.c_str(), path.size()}; }

nb::bytes to_bytes(const std::string& path) { return nb::bytes(path.data(), path.size()); }

template <class... Fields>
nb::dict record(const Fields&... fields) {
  nb::dict dict;
  ((dict[fields.first] = fields.second), ...);
  return dict;
}
#define FIELD(name) std::pair(#name, info.name)

nb::dict to_record(const PoolInfo& info) {
  return record(FIELD(name), std::pair("memory", to_string(info.memory)), FIELD(capacity_bytes), FIELD(reserved_bytes),
                FIELD(used_bytes), FIELD(buffers), FIELD(pooled_bytes), FIELD(padding_bytes), FIELD(hits),
                FIELD(misses), FIELD(returned), FIELD(hit_ratio));
}

nb::dict to_record(const NameInfo& info) {
  return record(FIELD(name), FIELD(pool), FIELD(revision), FIELD(nbytes), FIELD(tensors), FIELD(is_bundle),
                FIELD(writable), std::pair("dtype", info.dtype ? nb::cast(to_string(*info.dtype)) : nb::none()),
                std::pair("shape", info.dtype ? nb::cast(info.shape) : nb::none()), FIELD(owner), FIELD(age),
                std::pair("ttl", info.ttl ? nb::cast(*info.ttl) : nb::none()), FIELD(evictable));
}

nb::dict to_record(const ClientInfo& info) {
  return record(FIELD(id), FIELD(pid), FIELD(uid), FIELD(command), FIELD(buffers), FIELD(held_bytes),
                FIELD(cached_bytes), FIELD(age));
}

nb::dict to_record(const Status& info) {
  return record(FIELD(pid), FIELD(version),
                std::pair("socket", nb::steal(PyUnicode_DecodeFSDefault(info.socket.c_str()))), FIELD(uptime),
                FIELD(clients), FIELD(names), FIELD(tickets), FIELD(waiting), FIELD(requests));
}

template <class Ask>
nb::list records(const Ask& ask) {
  nb::list list;
  for (const auto& info : without_gil(ask)) list.append(to_record(info));
  return list;
}

std::uint64_t put(const Client& client, nb::handle name, nb::handle object, nb::handle meta, bool replace,
                  nb::handle ttl, bool evictable, bool writable, const nb::tuple& where) {
  const PutOptions options{meta_argument(meta),   replace,  writable, placement_of(where),
                           seconds_argument(ttl), evictable};
  const Value value = value_argument(object);
  const std::uint64_t revision = without_gil([&, text = name_of(name)] { return client.put(text, value, options); });
  update_arrays(value);
  return revision;
}

nb::object get_or_put(const Client& client, nb::handle name, const nb::callable& make, nb::handle timeout,
                      std::uint64_t newer_than, nb::handle meta, nb::handle ttl, bool evictable, bool writable,
                      const nb::tuple& where) {
  const GetOrPutOptions options{.timeout = seconds_argument(timeout),
                                .put = {.meta = meta_argument(meta),
                                        .writable = writable,
                                        .placement = placement_of(where),
                                        .ttl = seconds_argument(ttl),
                                        .evictable = evictable},
                                .newer_than = newer_than};
  Value made = Bundle();
  const auto make_value = [&] {
    const WithGil gil;
    return made = value_argument(make());
  };
  Value value = without_gil([&, text = name_of(name)] { return client.get_or_put(text, make_value, options); });
  update_arrays(made);
  return to_python(std::move(value));
}

nb::object load(const Client& client, nb::handle name, const nb::bytes& path, int if_different, bool reload,
                nb::handle timeout, nb::handle progress, nb::handle ttl, bool evictable, const nb::tuple& where) {
  LoadOptions options{static_cast<IfDifferent>(if_different), reload, seconds_argument(timeout), placement_of(where)};
  options.ttl = seconds_argument(ttl);
  options.evictable = evictable;
  if (!progress.is_none()) {
    options.progress = [progress](std::uint64_t done, std::uint64_t total) {
      const WithGil gil;
      progress(done, total);
    };
  }
  return to_python(
      without_gil([&, text = name_of(name), file = path_of(path)] { return client.load(text, file, options); }));
}

// The hot path, for a call that gives no placement.
PyTensor empty_by_default(const Client& client, nb::handle shape, nb::handle dtype) {
  const auto allocate = [&](Dims dims) {
    return PyTensor{without_gil([&, element = dtype_argument(dtype)] { return client.empty(dims, element); })};
  };
  std::int64_t length = 0;
  if (PyLong_CheckExact(shape.ptr()) && nb::try_cast(shape, length)) return allocate({&length, 1});
  return allocate(dims_argument(shape, "a shape"));
}

void bind_tensors(Class& type) {
  type.def("empty", empty_by_default, "shape"_a.none(), "dtype"_a.none());
  type.def(
          "allocate",
          [](const Client& client, nb::handle shape, nb::handle dtype, bool zeroed, const nb::tuple& where) {
            return PyTensor{without_gil([&, dims = dims_argument(shape, "a shape"), element = dtype_argument(dtype),
                                         placement = placement_of(where)] {
              return zeroed ? client.zeros(dims, element, placement) : client.empty(dims, element, placement);
            })};
          },
          "shape"_a.none(), "dtype"_a.none(), "zeroed"_a, "where"_a)
      .def(
          "tensor",
          [](const Client& client, nb::handle array, const nb::tuple& where) {
            const Tensor source = tensor_argument(array);
            return PyTensor{
                without_gil([&, placement = placement_of(where)] { return client.tensor(source, placement); })};
          },
          "array"_a.none(), "where"_a)
      .def(
          "share",
          [](const Client& client, nb::handle object, nb::handle ttl, std::int64_t claims, const nb::tuple& where) {
            const ShareOptions options{seconds_argument(ttl), claims_argument(claims), placement_of(where)};
            const Value value = value_argument(object);
            return without_gil([&] { return client.share(value, options); });
          },
          "value"_a.none(), "ttl"_a.none(), "claims"_a, "where"_a)
      .def("share_while_connected",
           [](const Client& client, nb::handle object, double ttl) {
             const Value value = value_argument(object);
             return without_gil([&] {
               detail::Session& sponsor = detail::ClientState::of(client).session();
               detail::Session* holder = detail::session_of(value);
               return detail::share(holder != nullptr ? *holder : sponsor, value, {.ttl = Seconds(ttl)}, &sponsor);
             });
           })
      .def(
          "claim",
          [](const Client& client, nb::handle ticket) {
            return to_python(without_gil([&, text = text_argument(ticket, "a ticket")] { return client.claim(text); }));
          },
          "ticket"_a.none());
}

void bind_names(Class& type) {
  type.def("put", put, "name"_a.none(), "value"_a.none(), "meta"_a.none(), "replace"_a, "ttl"_a.none(), "evictable"_a,
           "writable"_a, "where"_a)
      .def(
          "get",
          [](const Client& client, nb::handle name, nb::handle timeout, std::uint64_t newer_than, bool writable) {
            const GetOptions options{seconds_argument(timeout), newer_than, writable};
            return to_python(without_gil([&, text = name_of(name)] { return client.get(text, options); }));
          },
          "name"_a.none(), "timeout"_a.none(), "newer_than"_a, "writable"_a)
      .def("get_or_put", get_or_put, "name"_a.none(), "make"_a, "timeout"_a.none(), "newer_than"_a, "meta"_a.none(),
           "ttl"_a.none(), "evictable"_a, "writable"_a, "where"_a)
      .def("load", load, "name"_a.none(), "path"_a, "if_different"_a, "reload"_a, "timeout"_a.none(),
           "progress"_a.none(), "ttl"_a.none(), "evictable"_a, "where"_a)
      .def(
          "remove",
          [](const Client& client, nb::handle name) {
            without_gil([&, text = name_of(name)] { client.remove(text); });
          },
          "name"_a.none())
      .def("contains",
           [](const Client& client, nb::handle name) {
             return without_gil([&, text = name_of(name)] { return client.contains(text); });
           })
      .def(
          "names",
          [](const Client& client, nb::handle prefix) {
            return without_gil([&, text = text_argument(prefix, "a prefix")] { return client.names(text); });
          },
          "prefix"_a.none());
}

void bind_reports(Class& type) {
  type.def("pools", [](const Client& client) { return records([&] { return client.pools(); }); })
      .def(
          "list",
          [](const Client& client, nb::handle prefix) {
            return records([&, text = text_argument(prefix, "a prefix")] { return client.list(text); });
          },
          "prefix"_a.none())
      .def("clients", [](const Client& client,
                         const std::string& holding) { return records([&] { return client.clients(holding); }); })
      .def(
          "info",
          [](const Client& client, nb::handle name) {
            return to_record(without_gil([&, text = name_of(name)] { return client.info(text); }));
          },
          "name"_a.none())
      .def("metrics", [](const Client& client) { return without_gil([&] { return client.metrics(); }); })
      .def("status", [](const Client& client) { return to_record(without_gil([&] { return client.status(); })); })
      .def("trim", [](const Client& client, const std::string& pool) {
        return without_gil([&] { return client.trim(pool); });
      });
}

}  // namespace

void bind_client(nb::module_& module) {
  Class type(module, "Client");
  type.def("close", [](Client& client) { without_gil([&] { client.close(); }); });
  type.def("socket", [](const Client& client) { return to_bytes(detail::ClientState::of(client).socket()); });
  bind_tensors(type);
  bind_names(type);
  bind_reports(type);

  module.def(
      "connect",
      [](const nb::bytes& socket, nb::handle timeout, nb::handle spin) {
        const ConnectOptions options{path_of(socket), seconds_argument(timeout), seconds_argument(spin)};
        return without_gil([&] { return connect(options); });
      },
      "socket"_a, "timeout"_a.none(), "spin"_a.none());
  module.def("socket_of", [](nb::handle object) -> nb::object {
    const Value value = value_argument(object);
    const detail::Session* session = detail::session_of(value);
    return session == nullptr ? nb::none() : nb::object(to_bytes(session->socket()));
  });
}

}  // namespace tensord::python
