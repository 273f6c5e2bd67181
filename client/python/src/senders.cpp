// tensord.Sender and AnswerStream.

#include "channel_ends.hpp"
#include "session/client_state.hpp"
#include "values/outgoing.hpp"
#include "values/value_codec.hpp"

namespace tensord::python {
namespace {

using PySender = PyEnd<Sender>;

struct PyStream {
  std::optional<AnswerStream> stream;  // Until it has ended, failed or been closed.
  Seconds timeout;
};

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

auto sending_async(const char* name) {
  return [name](nb::handle self, nb::handle value, nb::handle meta, nb::handle timeout, nb::handle pool,
                nb::handle memory, nb::handle device, nb::handle stream) {
    return from_package("_channel_waits", name)(self, nb::make_tuple(value, meta, pool, memory, device, stream),
                                                seconds_argument(timeout).count());
  };
}

template <class Pending>
nb::class_<Pending> bind_pending(nb::module_& module, const char* name, Message (Pending::*try_next)(Seconds) const) {
  nb::class_<Pending> type(module, name);
  type.def("may_be_settled",
           [](const Pending& self) { return without_gil([&] { return detail::ChannelAccess::may_be_settled(self); }); })
      .def("begin_wait",
           [try_next](const Pending& self) {
             return make_attempt([self, try_next] { return (self.*try_next)(Seconds(0)); }, message_to_python);
           })
      .def("close", &Pending::close);
  return type;
}

void bind_attempts(nb::module_& module, nb::class_<PySender>& type) {
  nb::class_<Staged>(module, "_Staged").def("update_arrays", [](const Staged& self) { update_arrays(self.value); });
  bind_pending(module, "_PendingAnswer", &PendingAnswer::try_wait);
  bind_pending(module, "_PendingParts", &AnswerStream::try_next).def("ended", &AnswerStream::ended);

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
      .def("_has_most_requests",
           [](const PySender& self) { return detail::ChannelAccess::has_most_requests(self.end); })
      .def("_begin_stream",
           [to_object](const PySender& self, const Staged& staged) {
             return make_attempt([end = self.end, staged] { return end.stream(staged.value, staged.options); },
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
    const Tensor& tensor = nb::inst_ptr<PyTensor>(object)->tensor;
    // Letting go of the GIL would take as long as this does.
    if (detail::ChannelAccess::send_at_once(self.end, tensor)) {
      if (has_arrays()) update_arrays(tensor);
      return 1;
    }
    const Value value = tensor;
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

PyStream begin_stream(const PySender& self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
                      nb::handle memory, nb::handle device, nb::handle stream) {
  return {send_within_timeout(
              self, object, options_of(meta, timeout, pool, memory, device, stream),
              [&](const Value& value, const SendOptions& options) { return self.end.stream(value, options); }),
          seconds_argument(timeout)};
}

nb::object next_part(PyStream& self) {
  if (!self.stream) throw nb::stop_iteration();
  // A traceback may keep this object, and the receiver must hear at once that its caller has given up.
  AtExit end([&] { self.stream.reset(); });
  Message part = without_gil([stream = *self.stream, timeout = self.timeout] { return stream.next(timeout); });
  if (!part) throw nb::stop_iteration();
  end.dismiss();
  return message_to_python(std::move(part));
}

void bind_stream(nb::module_& module) {
  nb::class_<PyStream>(module, "AnswerStream", nb::is_final(),
                       "The parts of one answer, from Sender.stream(). Iterate over it to get each as a Message.")
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", next_part)
      .def(
          "close", [](PyStream& self) { self.stream.reset(); }, "Cancels the request, as dropping the stream does.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyStream& self, const nb::args&) { self.stream.reset(); });
}

PySender* join_as_sender(const Client& client, nb::handle channel, nb::handle min_receivers, nb::handle max_held,
                         nb::handle spin, nb::handle retries) {
  const std::string name = text_argument(channel, "a channel's name");
  const SenderOptions options{count_argument(min_receivers, "min_receivers"),
                              optional_count_argument(max_held, "max_held"), seconds_argument(spin)};
  const Retries count{count_argument(retries, "retries")};
  return new PySender(without_gil([&] { return client.sender(name, options, count); }), client, name);
}

}  // namespace

void bind_sender(nb::module_& module) {
  bind_stream(module);
  auto type = bind_end<PySender>(module, "Sender", "The sending end of a channel, from Client.sender().");
  def_sending(type, "send", send, nb::none(),
              "Gives the value to every receiver, or to one of each group, and returns how many it reached. After "
              "Timeout it has reached nobody. A pool tensor is not copied but frozen; anything else is copied once.");
  def_sending(type, "request", request, nb::none(),
              "Sends the value and returns the first answer. Raises Failed, or Unavailable as soon as none can come.");
  def_sending(
      type, "stream", begin_stream, nb::none(),
      "Sends the value as a request whose answer comes in parts. `timeout` is for sending, and then for each part.");
  def_sending(type, "stream_async", sending_async("stream"), nb::none(),
              "`stream` for `async for`. It sends the request when the loop begins.");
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
  module.def("sender", join_as_sender, "client"_a, "channel"_a.none(), "min_receivers"_a.none(), "max_held"_a.none(),
             "spin"_a.none(), "retries"_a.none());
}

}  // namespace tensord::python
