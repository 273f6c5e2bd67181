// What tensord.Client wraps. Its defaults, types and documentation are in _client.py.

#include <nanobind/stl/vector.h>

#include "attempt.hpp"
#include "bindings.hpp"
#include "load/load.hpp"
#include "session/client_state.hpp"
#include "values/incoming.hpp"
#include "values/outgoing.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;
using ClientClass = nb::class_<Client>;

std::string name_of(nb::handle name) { return text_argument(name, "a name"); }
std::string path_of(const nb::bytes& path) { return {path.c_str(), path.size()}; }

nb::bytes path_to_python(const std::string& path) { return nb::bytes(path.data(), path.size()); }

// A value with the path that it was loaded from, and its fingerprint. `obtain` sets the annotations that have those.
template <class Obtain>
nb::tuple with_source(const Obtain& obtain) {
  wire::Annotations source;
  const nb::object value = to_python(obtain(source));
  return nb::make_tuple(value, path_to_python(source.path), path_to_python(source.fingerprint));
}

// A call that fails may have frozen tensors too: one that is in doubt, or a batch.
template <class Put, class UpdateArrays>
auto publish(const Put& put, const UpdateArrays& update) {
  decltype(put()) result{};
  std::exception_ptr failure;
  try {
    result = without_gil(put);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  update();
  if (failure) std::rethrow_exception(failure);
  return result;
}

PutOptions put_options(nb::handle meta, bool replace, nb::handle ttl, bool evictable, bool writable,
                       const nb::tuple& where) {
  return {meta_argument(meta), replace, writable, placement_argument(where), seconds_argument(ttl), evictable};
}

std::uint64_t put(const Client& client, nb::handle name, nb::handle object, nb::handle meta, bool replace,
                  nb::handle ttl, bool evictable, bool persist, bool writable, const nb::tuple& where,
                  std::optional<std::uint64_t> if_revision) {
  const PutOptions options = put_options(meta, replace, ttl, evictable, writable, where);
  const Value value = value_argument(object);
  return publish(
      [&, text = name_of(name)] {
        return if_revision ? client.put_if_revision(text, value, *if_revision, options, Persist{persist})
                           : client.put(text, value, options, Persist{persist});
      },
      [&] { update_arrays(value); });
}

std::uint64_t patch(const Client& client, nb::handle name, nb::handle tensors, nb::handle meta,
                    std::optional<std::uint64_t> if_revision, nb::handle stream, nb::handle timeout) {
  const PatchOptions options{meta_argument(meta), if_revision, seconds_argument(timeout), stream_argument(stream)};
  const Value value = value_argument(tensors);
  return publish([&, text = name_of(name)] { return client.patch(text, value.bundle(), options); },
                 [&] { update_arrays(value); });
}

std::vector<std::string> names_of(const nb::list& names) {
  std::vector<std::string> all;
  all.reserve(names.size());
  for (const nb::handle name : names) all.push_back(name_of(name));
  return all;
}

std::vector<std::uint64_t> put_many(const Client& client, const nb::list& items, nb::handle meta, bool replace,
                                    nb::handle ttl, bool evictable, bool persist, bool writable,
                                    const nb::tuple& where) {
  const PutOptions options = put_options(meta, replace, ttl, evictable, writable, where);
  std::vector<std::pair<std::string, Value>> values;
  values.reserve(items.size());
  for (const nb::handle item : items) values.emplace_back(name_of(item[0]), value_argument(item[1]));
  return publish([&] { return client.put_many(values, options, Persist{persist}); },
                 [&] {
                   for (const auto& [name, value] : values) update_arrays(value);
                 });
}

nb::list get_many(const Client& client, const nb::list& names) {
  nb::list values;
  for (std::optional<Value>& value : without_gil([&, all = names_of(names)] { return client.get_many(all); }))
    values.append(value ? to_python(std::move(*value)) : nb::none());
  return values;
}

nb::tuple get_or_put(const Client& client, nb::handle name, const nb::callable& make, nb::handle timeout,
                     std::uint64_t newer_than, nb::handle meta, nb::handle ttl, bool evictable, bool persist,
                     bool writable, const nb::tuple& where, const std::string& fingerprint) {
  const GetOrPutOptions options{.timeout = seconds_argument(timeout),
                                .put = put_options(meta, true, ttl, evictable, writable, where),
                                .newer_than = newer_than};
  Value made = Bundle();
  const auto make_value = [&] {
    const WithGil gil;
    return made = value_argument(make());
  };
  return with_source([&, text = name_of(name)](wire::Annotations& source) {
    return publish(
        [&] {
          return detail::get_or_put(detail::ClientState::of(client), text, make_value, options, Persist{persist},
                                    fingerprint, source);
        },
        [&] { update_arrays(made); });
  });
}

LoadOptions load_options(int if_different, bool reload, nb::handle timeout, nb::handle ttl, bool evictable,
                         const nb::tuple& where) {
  return {.if_different = static_cast<IfDifferent>(if_different),
          .reload = reload,
          .timeout = seconds_argument(timeout),
          .placement = placement_argument(where),
          .ttl = seconds_argument(ttl),
          .evictable = evictable};
}

std::optional<DType> optional_dtype(nb::handle dtype) {
  return dtype.is_none() ? std::nullopt : std::optional(dtype_argument(dtype));
}

nb::tuple load(const Client& client, nb::handle name, const nb::bytes& path, int if_different, bool reload,
               nb::handle timeout, nb::handle progress, nb::handle ttl, bool evictable, bool persist,
               const nb::tuple& where, nb::handle dtype) {
  LoadOptions options = load_options(if_different, reload, timeout, ttl, evictable, where);
  if (!progress.is_none()) {
    options.progress = [progress](std::uint64_t done, std::uint64_t total) {
      const WithGil gil;
      progress(done, total);
    };
  }
  return with_source(
      [&, text = name_of(name), file = path_of(path), as = optional_dtype(dtype)](wire::Annotations& source) {
        return without_gil([&] {
          return detail::load(detail::ClientState::of(client), text, file, as, options, Persist{persist}, source);
        });
      });
}

nb::tuple load_foreign(const Client& client, nb::handle name, const std::vector<nb::bytes>& paths,
                       const nb::callable& read, int if_different, bool reload, nb::handle timeout, nb::handle ttl,
                       bool evictable, bool persist, const nb::tuple& where, nb::handle dtype) {
  const LoadOptions options = load_options(if_different, reload, timeout, ttl, evictable, where);
  Value made = Bundle();
  detail::ForeignFiles files{.dtype = optional_dtype(dtype), .read = [&] {
                               const WithGil gil;
                               return made = value_argument(read());
                             }};
  for (const nb::bytes& path : paths) files.paths.push_back(path_of(path));
  return with_source([&, text = name_of(name)](wire::Annotations& source) {
    return without_gil([&] {
      return detail::load_foreign(detail::ClientState::of(client), text, files, options, Persist{persist}, source);
    });
  });
}

nb::tuple get_newer(const Client& client, nb::handle name, nb::handle timeout, std::uint64_t newer_than) {
  const GetOptions options{seconds_argument(timeout), newer_than};
  return with_source([&, text = name_of(name)](wire::Annotations& source) {
    return without_gil([&] { return detail::get(detail::ClientState::of(client), text, options, &source); });
  });
}

nb::tuple get_present(const Client& client, nb::handle name, nb::handle timeout) {
  return with_source([&, text = name_of(name), for_room = seconds_argument(timeout)](wire::Annotations& source) {
    return without_gil([&] { return detail::get_present(detail::ClientState::of(client), text, for_room, source); });
  });
}

// The hot path, for a call that gives no placement.
nb::object empty_by_default(const Client& client, nb::handle shape, nb::handle dtype) {
  const auto allocate = [&](Dims dims) {
    const DType element = dtype_argument(dtype);
    nb::object object = make_object<PyTensor>();
    Tensor& tensor = nb::inst_ptr<PyTensor>(object)->tensor;
    if (!detail::allocate_at_once(client, dims, element, tensor))
      tensor = without_gil([&] { return client.empty(dims, element); });
    return object;
  };
  std::int64_t length = 0;
  if (PyLong_CheckExact(shape.ptr()) && nb::try_cast(shape, length)) return allocate({&length, 1});
  return allocate(dims_argument(shape, "a shape"));
}

void bind_tensors(ClientClass& type) {
  type.def("empty", empty_by_default, "shape"_a.none(), "dtype"_a.none());
  type.def(
          "allocate",
          [](const Client& client, nb::handle shape, nb::handle dtype, bool zeroed, const nb::tuple& where) {
            return PyTensor{without_gil([&, dims = dims_argument(shape, "a shape"), element = dtype_argument(dtype),
                                         placement = placement_argument(where)] {
              return zeroed ? client.zeros(dims, element, placement) : client.empty(dims, element, placement);
            })};
          },
          "shape"_a.none(), "dtype"_a.none(), "zeroed"_a, "where"_a)
      .def(
          "tensor",
          [](const Client& client, nb::handle array, const nb::tuple& where) {
            const Tensor source = tensor_argument(array);
            return PyTensor{
                without_gil([&, placement = placement_argument(where)] { return client.tensor(source, placement); })};
          },
          "array"_a.none(), "where"_a)
      .def(
          "share",
          [](const Client& client, nb::handle object, nb::handle ttl, std::int64_t claims, const nb::tuple& where) {
            const ShareOptions options{seconds_argument(ttl), claims_argument(claims), placement_argument(where)};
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

void bind_names(ClientClass& type) {
  type.def("put", put, "name"_a.none(), "value"_a.none(), "meta"_a.none(), "replace"_a, "ttl"_a.none(), "evictable"_a,
           "persist"_a, "writable"_a, "where"_a, "if_revision"_a.none())
      .def(
          "get",
          [](const Client& client, nb::handle name, nb::handle timeout, std::uint64_t newer_than, bool writable) {
            const GetOptions options{seconds_argument(timeout), newer_than, writable};
            return to_python(without_gil([&, text = name_of(name)] { return client.get(text, options); }));
          },
          "name"_a.none(), "timeout"_a.none(), "newer_than"_a, "writable"_a)
      .def(
          "begin_get",
          [](const Client& client, nb::handle name, nb::handle timeout, std::uint64_t newer_than, bool writable) {
            const GetOptions options{seconds_argument(timeout), newer_than, writable};
            return make_attempt([client, options, text = name_of(name)] { return client.get(text, options); },
                                to_python);
          },
          "name"_a.none(), "timeout"_a.none(), "newer_than"_a, "writable"_a)
      .def("patch", patch, "name"_a.none(), "tensors"_a, "meta"_a.none(), "if_revision"_a.none(), "stream"_a.none(),
           "timeout"_a.none())
      .def("get_or_put", get_or_put, "name"_a.none(), "make"_a, "timeout"_a.none(), "newer_than"_a, "meta"_a.none(),
           "ttl"_a.none(), "evictable"_a, "persist"_a, "writable"_a, "where"_a, "fingerprint"_a)
      .def("load", load, "name"_a.none(), "path"_a, "if_different"_a, "reload"_a, "timeout"_a.none(),
           "progress"_a.none(), "ttl"_a.none(), "evictable"_a, "persist"_a, "where"_a, "dtype"_a.none())
      .def("load_foreign", load_foreign, "name"_a.none(), "paths"_a, "read"_a, "if_different"_a, "reload"_a,
           "timeout"_a.none(), "ttl"_a.none(), "evictable"_a, "persist"_a, "where"_a, "dtype"_a.none())
      .def("get_newer", get_newer, "name"_a.none(), "timeout"_a.none(), "newer_than"_a)
      .def("get_present", get_present, "name"_a.none(), "timeout"_a.none())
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

void bind_batches(ClientClass& type) {
  type.def("put_many", put_many, "items"_a, "meta"_a.none(), "replace"_a, "ttl"_a.none(), "evictable"_a, "persist"_a,
           "writable"_a, "where"_a);
  type.def("get_many", get_many, "names"_a);
  type.def(
      "contains_many",
      [](const Client& client, const nb::list& names) {
        return without_gil([&, all = names_of(names)] { return client.contains_many(all); });
      },
      "names"_a);
  type.def(
      "remove_many",
      [](const Client& client, const nb::list& names) {
        return without_gil([&, all = names_of(names)] { return client.remove_many(all); });
      },
      "names"_a);
}

}  // namespace

void bind_client(nb::module_& module) {
  ClientClass type(module, "Client");
  type.def("close", [](Client& client) { without_gil([&] { client.close(); }); });
  type.def("socket", [](const Client& client) { return path_to_python(detail::ClientState::of(client).socket()); });
  bind_tensors(type);
  bind_names(type);
  bind_batches(type);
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
    return session == nullptr ? nb::none() : nb::object(path_to_python(session->socket()));
  });
  module.def("writable_through_several_clients", [](const PyBundle& self) {
    const detail::Session* first = detail::session_of(self.bundle);
    return std::any_of(self.bundle.begin(), self.bundle.end(), [&](const Bundle::Entry& entry) {
      return entry.second.writable() && detail::session_of(entry.second) != nullptr &&
             detail::session_of(entry.second) != first;
    });
  });
}

}  // namespace tensord::python
