#pragma once

#include "attempt.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "channel/end.hpp"

// What the bindings of Sender, Receiver and Message share. Their calls for asyncio are in _channel_waits.py.
namespace tensord::python {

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

// What an async call sends. A sender's lies in its pools, so that it is copied once however often sending is tried.
struct Staged {
  Value value;
  SendOptions options;
};

// A Message object in the making. It is made before a wait, so that less is left to do when the message comes.
class NewMessage {
 public:
  NewMessage();
  // No other thread can reach it, so it needs no GIL.
  [[nodiscard]] Message& message() const;
  // None if it is still empty.
  nb::object finish() &&;

 private:
  nb::object object_;
  nb::object tensor_;
};

// None for an empty one.
nb::object message_to_python(Message message);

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

// Binds a method whose arguments are those of `send`, and then any further ones.
template <class Type, class Method, class Timeout, class... Further>
void def_sending(Type& type, const char* name, Method method, const Timeout& timeout, const char* doc,
                 const Further&... further) {
  type.def(name, method, "value"_a.none(), "meta"_a = nb::none(), "timeout"_a.none() = timeout, nb::kw_only(),
           "pool"_a = nb::none(), "memory"_a = nb::none(), "device"_a = nb::none(), "stream"_a = nb::none(), further...,
           doc);
}

template <class Self>
nb::class_<Self> bind_end(nb::module_& module, const char* name, const char* doc) {
  const auto close = [](Self& self) {
    without_gil([&] { self.end.close(); });
    if constexpr (requires { self.put_back; }) self.drop_put_back();
  };
  nb::class_<Self> type(module, name, nb::is_weak_referenceable(), nb::is_final(), doc);
  type.def_ro("channel", &Self::channel, "The name of its channel.")
      .def("close", close, "Leaves the channel, and ends calls that wait. What was sent or received stays valid.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [close](Self& self, const nb::args&) { close(self); })
      .def("__repr__", [name](const Self& self) { return cat(name, "(", quote(self.channel), ")"); });
  return type;
}

}  // namespace tensord::python
