// tensord.Sender, Receiver and Message. Their calls for asyncio are in _channel_waits.py.

#include "attempt.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "channel/end.hpp"
#include "session/client_state.hpp"
#include "shared/link.hpp"
#include "values/outgoing.hpp"
#include "values/value_codec.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;

template <class End>
struct PyEnd {
  PyEnd(End joined, Client owner, std::string name)
      : end(std::move(joined)), client(std::move(owner)), channel(std::move(name)) {}
  PyEnd(const PyEnd&) = delete;
  PyEnd& operator=(const PyEnd&) = delete;
  // Leaving the channel waits briefly for the daemon.
  ~PyEnd() {
    const WithoutGil released;
    end = {};
  }

  End end;  // Closing it does not change the handle, so calls need no copy of their own.
  const Client client;
  const std::string channel;
};
using PySender = PyEnd<Sender>;
using PyReceiver = PyEnd<Receiver>;

// The value is only in `value`, so that closing that object releases its buffer.
struct PyMessage {
  nb::object value;
  Meta meta;
  Message message;
};

// A value that lies in the sender's pools, so that it is copied once however often sending it is tried.
struct Staged {
  Value value;
  SendOptions options;
};

nb::object message_to_python(Message message) {
  if (!message) return nb::none();
  Value& value = detail::ChannelAccess::value_of(message);
  nb::object object = value.is_bundle()
                          ? to_python(value)
                          : make_object<PyTensor>(std::move(detail::TensorAccess::tensor_of(value)), value.meta());
  Meta meta = std::move(value).meta();
  if (value.is_bundle()) value.close();  // NOLINT(bugprone-use-after-move): only its meta has gone.
  return make_object<PyMessage>(std::move(object), std::move(meta), std::move(message));
}

std::uint32_t count_argument(nb::handle object, const char* what) {
  const long long count = PyLong_AsLongLong(object.ptr());
  if (count < 0 || count > UINT32_MAX) {
    PyErr_Clear();
    fail(Code::invalid_argument, what, " must be a count, not ", quote(nb::repr(object).c_str()));
  }
  return count;
}

std::optional<std::uint32_t> optional_count_argument(nb::handle object, const char* what) {
  return object.is_none() ? std::nullopt : std::optional(count_argument(object, what));
}

Policy policy_argument(nb::handle object) {
  const std::string name = text_argument(object, "policy");
  if (name != "block" && name != "latest")
    fail(Code::invalid_argument, "policy must be 'block' or 'latest', not ", quote(name));
  return name == "block" ? Policy::block : Policy::latest;
}

// Without a timeout, a full pool is an error and not a wait, as in `get_or_put`.
SendOptions options_of(nb::handle meta, nb::handle timeout, nb::handle pool, nb::handle memory, nb::handle device,
                       nb::handle stream) {
  SendOptions options{meta_argument(meta), {}, placement_argument(pool, memory, device, stream, timeout)};
  options.timeout = options.placement.timeout;
  if (timeout.is_none()) options.placement.timeout = Seconds(0);
  return options;
}

Value in_pools(const Client& client, const Value& value, const Placement& placement) {
  detail::Outgoing outgoing(detail::ClientState::of(client).session(), value, {}, placement);
  if (const detail::TensorState* single = outgoing.single()) return detail::make_tensor(*single);
  const wire::Content content = outgoing.gather();
  return detail::decode_content(content, outgoing.parts());
}

// Runs a call that sends the value. Even one that fails may have frozen it.
template <class Call>
auto freezing(const Value& value, const Call& call) {
  try {
    auto result = without_gil(call);
    update_arrays(value);
    return result;
  } catch (const Error&) {
    update_arrays(value);
    throw;
  }
}

// One timeout covers the wait for room in the pool and the wait in the channel.
template <class Send>
auto send_within_timeout(const PySender& self, nb::handle object, SendOptions options, const Send& send) {
  const Value value = value_argument(object);
  return freezing(value, [&] {
    const detail::TimeLimit limit(options.timeout);
    const bool may_copy = value.is_bundle() || detail::TensorAccess::tensor_of(value).memory() == Memory::mem;
    if (options.placement.timeout <= Seconds(0) || !may_copy) return send(value, options);
    const Nanos start = monotonic_now();
    const Value pooled = in_pools(self.client, value, options.placement);
    options.timeout -= Seconds(to_seconds(monotonic_now() - start));
    return send(pooled, options);
  });
}

// Binds a method whose arguments are those of `send`.
template <class Type, class Method, class Timeout>
void def_sending(Type& type, const char* name, Method method, const Timeout& timeout, const char* doc) {
  type.def(name, method, "value"_a.none(), "meta"_a = nb::none(), "timeout"_a.none() = timeout, nb::kw_only(),
           "pool"_a = nb::none(), "memory"_a = nb::none(), "device"_a = nb::none(), "stream"_a = nb::none(), doc);
}

auto sending_async(const char* name) {
  return [name](nb::handle self, nb::handle value, nb::handle meta, nb::handle timeout, nb::handle pool,
                nb::handle memory, nb::handle device, nb::handle stream) {
    return from_package("_channel_waits", name)(self, nb::make_tuple(value, meta, pool, memory, device, stream),
                                                seconds_argument(timeout).count());
  };
}

template <class End>
nb::class_<PyEnd<End>> bind_end(nb::module_& module, const char* name, const char* doc) {
  using Self = PyEnd<End>;
  const auto close = [](Self& self) { without_gil([&] { self.end.close(); }); };
  nb::class_<Self> type(module, name, nb::is_weak_referenceable(), nb::is_final(), doc);
  type.def_ro("channel", &Self::channel, "The name of its channel.")
      .def("close", close, "Leaves the channel, and ends calls that wait. What was sent or received stays valid.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [close](Self& self, const nb::args&) { close(self); })
      .def("__repr__", [name](const Self& self) { return cat(name, "(", quote(self.channel), ")"); });
  return type;
}

void bind_attempts(nb::module_& module, nb::class_<PySender>& type) {
  nb::class_<Staged>(module, "_Staged").def("update_arrays", [](const Staged& self) { update_arrays(self.value); });
  nb::class_<PendingAnswer>(module, "_PendingAnswer")
      .def("may_be_settled",
           [](const PendingAnswer& self) {
             const WithoutGil released;
             return detail::ChannelAccess::may_be_settled(self);
           })
      .def(
          "begin_wait",
          [](const PendingAnswer& self) { return make_attempt([self] { return self.try_wait(); }, message_to_python); })
      .def("close", &PendingAnswer::close);

  const auto to_object = [](auto result) { return nb::cast(std::move(result)); };
  type.def("_begin_staging",
           [to_object](const PySender& self, const nb::tuple& given) {
             const Staged foreign{value_argument(given[0]),
                                  options_of(given[1], nb::int_(0), given[2], given[3], given[4], given[5])};
             const auto stage = [client = self.client, foreign] {
               return Staged{in_pools(client, foreign.value, foreign.options.placement), foreign.options};
             };
             return make_attempt(stage, to_object);
           })
      .def("_begin_send",
           [to_object](const PySender& self, const Staged& staged) {
             return make_attempt([end = self.end, staged] { return end.send(staged.value, staged.options); },
                                 to_object);
           })
      .def("_begin_request", [to_object](const PySender& self, const Staged& staged) {
        return make_attempt([end = self.end, staged] { return end.begin_request(staged.value, staged.options); },
                            to_object);
      });
}

std::uint32_t send(const PySender& self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
                   nb::handle memory, nb::handle device, nb::handle stream) {
  const bool plain =
      meta.is_none() && timeout.is_none() && pool.is_none() && memory.is_none() && device.is_none() && stream.is_none();
  static const nb::handle tensor_type = nb::type<PyTensor>();
  if (plain && object.type().is(tensor_type) && nb::inst_ready(object)) {
    const Value value = nb::inst_ptr<PyTensor>(object)->tensor;
    return freezing(value, [&] { return self.end.send(detail::TensorAccess::tensor_of(value)); });
  }
  return send_within_timeout(
      self, object, options_of(meta, timeout, pool, memory, device, stream),
      [&](const Value& value, const SendOptions& options) { return self.end.send(value, options); });
}

// In two steps, so that arrays refuse writes, and a foreign one is let go, while the answer is awaited.
nb::object request(const PySender& self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
                   nb::handle memory, nb::handle device, nb::handle stream) {
  const Nanos start = monotonic_now();
  const PendingAnswer pending = send_within_timeout(
      self, object, options_of(meta, timeout, pool, memory, device, stream),
      [&](const Value& value, const SendOptions& options) { return self.end.begin_request(value, options); });
  const Seconds left = seconds_argument(timeout) - Seconds(to_seconds(monotonic_now() - start));
  return message_to_python(without_gil([&] { return pending.wait(left); }));
}

void bind_sender(nb::module_& module) {
  auto type = bind_end<Sender>(module, "Sender", "The sending end of a channel, from Client.sender().");
  def_sending(type, "send", send, nb::none(),
              "Gives the value to every receiver and returns how many it reached. After Timeout it has reached nobody. "
              "A pool tensor is not copied but frozen; anything else is copied once.");
  def_sending(type, "request", request, nb::none(),
              "Sends the value and returns the first answer. Raises Unavailable as soon as none can come.");
  def_sending(type, "send_async", sending_async("send"), nb::none(),
              "`send` for asyncio. A call that is cancelled has sent nothing.");
  def_sending(type, "request_async", sending_async("request"), nb::none(),
              "`request` for asyncio. Beyond 256 at once, calls wait their turn.");
  type.def(
          "fileno", [](const PySender& self) { return without_gil([&] { return self.end.fd(); }); },
          "A descriptor for an event loop. After a Timeout, it becomes readable when the call may succeed. Then call "
          "clear_fd(), and try again with timeout=0.")
      .def(
          "clear_fd", [](const PySender& self) { without_gil([&] { self.end.clear_fd(); }); },
          "Makes fileno() unreadable again.");
  bind_attempts(module, type);
}

nb::object next(const PyReceiver& self) {
  try {
    return message_to_python(without_gil([&] { return self.end.recv(); }));
  } catch (const Error& error) {
    if (error.code() == Code::closed) throw nb::stop_iteration();
    throw;
  }
}

void bind_receiver(nb::module_& module) {
  bind_end<Receiver>(module, "Receiver",
                     "The receiving end of a channel, from Client.receiver(). `for` and `async for` end at Closed.")
      .def(
          "recv",
          [](const PyReceiver& self, nb::handle timeout) {
            return message_to_python(
                without_gil([&, limit = seconds_argument(timeout)] { return self.end.recv(limit); }));
          },
          "timeout"_a = nb::none(), "The next message, in order for each sender. Raises Timeout or Closed.")
      .def(
          "try_recv",
          [](const PyReceiver& self, nb::handle timeout) {
            return message_to_python(
                without_gil([&, limit = seconds_argument(timeout)] { return self.end.try_recv(limit); }));
          },
          "timeout"_a.none() = 0, "Like `recv`, but returns None instead of raising Timeout.")
      .def(
          "recv_async",
          [](nb::handle self, nb::handle timeout) {
            return from_package("_channel_waits", "recv")(self, seconds_argument(timeout).count());
          },
          "timeout"_a = nb::none(), "`recv` for asyncio. A call that is cancelled has taken nothing.")
      .def("_begin_recv",
           [](const PyReceiver& self) {
             return make_attempt([end = self.end] { return end.try_recv(); }, message_to_python);
           })
      .def_prop_ro(
          "dropped", [](const PyReceiver& self) { return without_gil([&] { return self.end.dropped(); }); },
          "How many messages it has missed.")
      .def(
          "fileno", [](const PyReceiver& self) { return without_gil([&] { return self.end.fd(); }); },
          "A descriptor for an event loop. It is readable while a message is queued, and now and then without one, so "
          "follow it with try_recv().")
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", next)
      .def("__aiter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__anext__", [](nb::handle self) { return from_package("_channel_waits", "recv_or_stop")(self); });
}

const PyMessage& require_open(const PyMessage& self) {
  if (!self.message) fail(Code::closed, "the message is closed");
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): Python owns it.
}

bool reply(const PyMessage& self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
           nb::handle memory, nb::handle device, nb::handle stream) {
  const SendOptions options{.meta = meta_argument(meta),
                            .placement = placement_argument(pool, memory, device, stream, timeout)};
  const Value value = value_argument(object);
  return freezing(value, [&, message = self.message] { return message.reply(value, options); });
}

void bind_message(nb::module_& module) {
  const auto close = [](PyMessage& self) { const PyMessage last = std::exchange(self, {}); };
  nb::class_<PyMessage> type(module, "Message", nb::is_final(), "A value that came over a channel.");
  type.def_prop_ro(
          "value", [](const PyMessage& self) { return require_open(self).value; },
          "A read-only Tensor or Bundle. It stays valid as long as it is kept.")
      .def_prop_ro(
          "meta", [](const PyMessage& self) { return require_open(self).meta; }, "The strings that were sent with it.")
      .def_prop_ro(
          "sequence", [](const PyMessage& self) { return require_open(self).message.sequence(); },
          "How many messages its sender had sent before it. An answer has its request's.")
      .def_prop_ro(
          "is_request", [](const PyMessage& self) { return require_open(self).message.is_request(); },
          "Whether it came from request(), and so can be answered with reply().")
      .def("close", close, "Drops the message. If it is a request that has no answer, its caller gets Unavailable.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [close](PyMessage& self, const nb::args&) { close(self); })
      .def("__repr__", [](const PyMessage& self) {
        if (!self.message) return std::string("Message(closed)");
        return cat("Message(", nb::repr(self.value).c_str(), ", sequence=", self.message.sequence(), ")");
      });
  def_sending(type, "reply", reply, 0,
              "Answers a request, once. It never waits for the caller, and returns False if that has gone.");
}

PySender* join_as_sender(const Client& client, nb::handle channel, nb::handle min_receivers, nb::handle max_held,
                         nb::handle spin) {
  const std::string name = text_argument(channel, "a channel's name");
  const SenderOptions options{count_argument(min_receivers, "min_receivers"),
                              optional_count_argument(max_held, "max_held"), seconds_argument(spin)};
  return new PySender(without_gil([&] { return client.sender(name, options); }), client, name);
}

PyReceiver* join_as_receiver(const Client& client, nb::handle channel, nb::handle policy, nb::handle depth,
                             bool until_closed, nb::handle spin) {
  const std::string name = text_argument(channel, "a channel's name");
  const ReceiverOptions options{policy_argument(policy), optional_count_argument(depth, "depth"), until_closed,
                                seconds_argument(spin)};
  return new PyReceiver(without_gil([&] { return client.receiver(name, options); }), client, name);
}

}  // namespace

void bind_channels(nb::module_& module) {
  bind_message(module);
  bind_sender(module);
  bind_receiver(module);
  module.attr("most_requests") = shared::kMaxRequests;
  module.def("sender", join_as_sender, "client"_a, "channel"_a.none(), "min_receivers"_a.none(), "max_held"_a.none(),
             "spin"_a.none());
  module.def("receiver", join_as_receiver, "client"_a, "channel"_a.none(), "policy"_a.none(), "depth"_a.none(),
             "until_closed"_a, "spin"_a.none());
}

}  // namespace tensord::python
