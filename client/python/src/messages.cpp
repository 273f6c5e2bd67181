// tensord.Message.

#include "channel_ends.hpp"

namespace tensord::python {
namespace {

// The value is only in `value`, so that closing that object releases its buffer.
struct PyMessage {
  nb::object value;
  Meta meta;
  Message message;
};

const PyMessage& require_open(const PyMessage& self) {
  if (!self.message) fail(Code::closed, "the message is closed");
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): Python owns it.
}

Staged reply_of(nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool, nb::handle memory,
                nb::handle device, nb::handle stream) {
  SendOptions options{.meta = meta_argument(meta),
                      .placement = placement_argument(pool, memory, device, stream, timeout)};
  return {value_argument(object), std::move(options)};
}

// One timeout is for room in the pool, and for room in the stream.
bool give(const Message& message, const Staged& reply, bool more) {
  return more ? message.reply(reply.value, reply.options, More{reply.options.placement.timeout})
              : message.reply(reply.value, reply.options);
}

bool reply(const PyMessage& self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
           nb::handle memory, nb::handle device, nb::handle stream, bool more) {
  const Staged staged = reply_of(object, meta, timeout, pool, memory, device, stream);
  return freezing(staged.value, [&, message = self.message] { return give(message, staged, more); });
}

nb::object reply_async(nb::handle self, nb::handle object, nb::handle meta, nb::handle timeout, nb::handle pool,
                       nb::handle memory, nb::handle device, nb::handle stream, bool more) {
  return from_package("_channel_waits", "reply")(self, reply_of(object, meta, timeout, pool, memory, device, stream),
                                                 more);
}

// An exception's text may have anything in it, and reporting it must not raise another.
bool fail_request(const PyMessage& self, nb::handle reason) {
  const nb::bytes text(nb::str(reason).attr("encode")("utf-8", "backslashreplace"));
  const std::string_view bytes(text.c_str(), text.size());
  return without_gil([&, message = self.message] { return message.fail(bytes); });
}

}  // namespace

NewMessage::NewMessage() : object_(make_object<PyMessage>()), tensor_(make_object<PyTensor>()) {}

Message& NewMessage::message() const { return nb::inst_ptr<PyMessage>(object_)->message; }

nb::object NewMessage::finish() && {
  PyMessage& self = *nb::inst_ptr<PyMessage>(object_);
  if (!self.message) return nb::none();
  Value& value = detail::ChannelAccess::value_of(self.message);
  if (value.is_bundle()) {
    self.value = to_python(value);
    self.meta = value.meta();
    value.close();
    return std::move(object_);
  }
  PyTensor& tensor = *nb::inst_ptr<PyTensor>(tensor_);
  tensor.tensor = std::move(detail::TensorAccess::tensor_of(value));
  if (!value.meta().empty()) tensor.meta = self.meta = std::move(value).meta();
  self.value = std::move(tensor_);
  return std::move(object_);
}

nb::object message_to_python(Message message) {
  if (!message) return nb::none();
  NewMessage made;
  made.message() = std::move(message);
  return std::move(made).finish();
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
          "Whether it came from request() or stream(), and so can be answered with reply().")
      .def_prop_ro(
          "cancelled",
          [](const PyMessage& self) {
            return without_gil([message = require_open(self).message] { return message.cancelled(); });
          },
          "Whether the caller of a request wants no more of its answer: it has left its loop, timed out or ended.")
      .def(
          "end", [](const PyMessage& self) { return without_gil([message = self.message] { return message.end(); }); },
          "Ends a stream without a further part. Returns False if the request is cancelled.")
      .def("fail", fail_request, "text"_a,
           "Has the caller raise Failed with this text, after the parts so far. Returns False if the request is "
           "cancelled.")
      .def("_begin_reply",
           [](const PyMessage& self, const Staged& staged, bool more) {
             return make_attempt([message = self.message, staged, more] { return give(message, staged, more); },
                                 [](bool result) { return nb::cast(result); });
           })
      .def("close", close,
           "Drops the message. If it is a request that has had no last reply, its caller gets Unavailable.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [close](PyMessage& self, const nb::args&) { close(self); })
      .def("__repr__", [](const PyMessage& self) {
        if (!self.message) return std::string("Message(closed)");
        return cat("Message(", nb::repr(self.value).c_str(), ", sequence=", self.message.sequence(), ")");
      });
  def_sending(type, "reply", reply, 0,
              "Gives a request its only or last reply, which never waits for the caller. With `more` it is a part of a "
              "stream, and raises Timeout if that stays full. Returns False if the caller has gone.",
              "more"_a = false);
  def_sending(type, "reply_async", reply_async, 0, "`reply` for asyncio.", "more"_a = false);
}

}  // namespace tensord::python
