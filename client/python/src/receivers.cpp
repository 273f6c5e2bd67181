// tensord.Receiver.

#include <unistd.h>

#include <deque>

#include "channel_ends.hpp"

namespace tensord::python {
namespace {

struct PyReceiver : PyEnd<Receiver> {
  using PyEnd::PyEnd;

  // The messages of a batch that was interrupted or cancelled, which come before all others. The GIL guards them.
  std::deque<Message> put_back;
  pid_t put_back_by = 0;
  std::uint64_t closed_with = 0;

  // They are not for a forked child.
  [[nodiscard]] bool has_put_back() const { return !put_back.empty() && put_back_by == ::getpid(); }
  void drop_put_back() { closed_with += std::exchange(put_back, {}).size(); }
  Message take_back() {
    Message message = std::move(put_back.front());
    put_back.pop_front();
    return message;
  }
};

// An async batch, until it is handed over or put back.
struct Batch {
  std::vector<Message> messages;
};

// None if the time is up, unless a message `must_come`.
nb::object receive(PyReceiver& self, Nanos timeout, bool must_come) {
  if (self.has_put_back()) return message_to_python(self.take_back());
  NewMessage made;
  Message& message = made.message();
  if (!detail::ChannelAccess::receive_at_once(self.end, message))
    without_gil([&] { detail::ChannelAccess::receive(self.end, message, timeout, must_come); });
  return std::move(made).finish();
}

Nanos nanos_argument(nb::handle timeout) {
  return timeout.is_none() ? kNever : from_seconds(seconds_argument(timeout).count());
}

nb::object next(PyReceiver& self) {
  try {
    return receive(self, kNever, true);
  } catch (const Error& error) {
    if (error.code() == Code::closed) throw nb::stop_iteration();
    throw;
  }
}

void put_back(PyReceiver& self, Batch& batch) {
  if (!batch.messages.empty() && self.put_back.empty()) self.put_back_by = ::getpid();
  for (; !batch.messages.empty(); batch.messages.pop_back()) self.put_back.push_front(std::move(batch.messages.back()));
}

nb::list hand_over(Batch& batch) {
  nb::list list;
  for (Message& message : std::exchange(batch.messages, {})) list.append(message_to_python(std::move(message)));
  return list;
}

std::uint32_t batch_size_argument(nb::handle object) {
  const std::uint32_t size = count_argument(object, "max_size");
  if (size == 0) fail(Code::invalid_argument, "max_size must be at least 1");
  return size;
}

nb::list recv_batch(PyReceiver& self, nb::handle max_size, nb::handle max_wait, nb::handle timeout) {
  const std::uint32_t size = batch_size_argument(max_size);
  const Seconds wait = seconds_argument(max_wait);
  const Seconds limit = seconds_argument(timeout);
  Batch batch;
  const AtExit keep_what_has_come([&] { put_back(self, batch); });
  while (self.has_put_back() && batch.messages.size() < size) batch.messages.push_back(self.take_back());
  without_gil([&] { detail::ChannelAccess::fill_batch(self.end, batch.messages, size, wait, limit); });
  return hand_over(batch);
}

// Its result is whether a message has come.
Attempt* begin_adding(PyReceiver& self, Batch& batch) {
  const bool is_first = batch.messages.empty();
  const auto add = [&batch](Message message) {
    const bool has_come = static_cast<bool>(message);
    if (has_come) batch.messages.push_back(std::move(message));
    return nb::cast(has_come);
  };
  if (self.has_put_back()) return make_attempt([message = self.take_back()] { return message; }, add);
  return make_attempt(
      [end = self.end, is_first] { return is_first ? end.try_recv() : detail::ChannelAccess::add_to_batch(end); }, add);
}

Attempt* begin_recv(PyReceiver& self) {
  if (self.has_put_back()) return make_attempt([message = self.take_back()] { return message; }, message_to_python);
  return make_attempt([end = self.end] { return end.try_recv(); }, message_to_python);
}

Policy policy_argument(nb::handle object) {
  const std::string name = text_argument(object, "policy");
  if (name != "block" && name != "latest")
    fail(Code::invalid_argument, "policy must be 'block' or 'latest', not ", quote(name));
  return name == "block" ? Policy::block : Policy::latest;
}

PyReceiver* join_as_receiver(const Client& client, nb::handle channel, nb::handle policy, nb::handle depth,
                             bool until_closed, nb::handle spin, nb::handle group) {
  const std::string name = text_argument(channel, "a channel's name");
  const ReceiverOptions options{policy_argument(policy), optional_count_argument(depth, "depth"), until_closed,
                                seconds_argument(spin)};
  const Group joined{group.is_none() ? "" : text_argument(group, "a group's name")};
  if (!group.is_none() && joined.name.empty())
    fail(Code::invalid_argument, "a group's name cannot be empty; give None for no group");
  return new PyReceiver(without_gil([&] { return client.receiver(name, options, joined); }), client, name);
}

}  // namespace

void bind_receiver(nb::module_& module) {
  nb::class_<Batch>(module, "_Batch").def(nb::init<>()).def("hand_over", hand_over);
  bind_end<PyReceiver>(module, "Receiver",
                       "The receiving end of a channel, from Client.receiver(). `for` and `async for` end at Closed.")
      .def(
          "recv", [](PyReceiver& self, nb::handle timeout) { return receive(self, nanos_argument(timeout), true); },
          "timeout"_a = nb::none(), "The next message, in order for each sender. Raises Timeout or Closed.")
      .def(
          "try_recv",
          [](PyReceiver& self, nb::handle timeout) { return receive(self, nanos_argument(timeout), false); },
          "timeout"_a.none() = 0, "Like `recv`, but returns None instead of raising Timeout.")
      .def(
          "recv_batch", recv_batch, "max_size"_a = 32, "max_wait"_a.none() = 0.005, "timeout"_a = nb::none(),
          "A list of messages. It waits for one as `recv` does, and then for up to `max_wait` until it has `max_size`.")
      .def(
          "recv_batch_async",
          [](nb::handle self, nb::handle max_size, nb::handle max_wait, nb::handle timeout) {
            return from_package("_channel_waits", "recv_batch")(self, batch_size_argument(max_size),
                                                                seconds_argument(max_wait).count(),
                                                                seconds_argument(timeout).count());
          },
          "max_size"_a = 32, "max_wait"_a.none() = 0.005, "timeout"_a = nb::none(),
          "`recv_batch` for asyncio. What a cancelled call had gathered comes with the next.")
      .def("_begin_adding", begin_adding)
      .def("_put_back", put_back)
      .def(
          "recv_async",
          [](nb::handle self, nb::handle timeout) {
            return from_package("_channel_waits", "recv")(self, seconds_argument(timeout).count());
          },
          "timeout"_a = nb::none(), "`recv` for asyncio. A call that is cancelled has taken nothing.")
      .def("_begin_recv", begin_recv)
      .def_prop_ro(
          "dropped",
          [](const PyReceiver& self) { return without_gil([&] { return self.end.dropped(); }) + self.closed_with; },
          "How many messages it has missed.")
      .def(
          "fileno", [](const PyReceiver& self) { return without_gil([&] { return self.end.fd(); }); },
          "A descriptor for an event loop. It is readable while a message is queued, and now and then without one, so "
          "follow it with try_recv().")
      .def("__iter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__next__", next)
      .def("__aiter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__anext__", [](nb::handle self) { return from_package("_channel_waits", "recv_or_stop")(self); });
  module.def("receiver", join_as_receiver, "client"_a, "channel"_a.none(), "policy"_a.none(), "depth"_a.none(),
             "until_closed"_a, "spin"_a.none(), "group"_a.none());
}

}  // namespace tensord::python
