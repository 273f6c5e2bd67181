#pragma once

// What every C function does on its way in and out: checked arguments, cleared results, and no exception.

#include <tensord/tensord.h>
#include <tensord/tensord.hpp>

#include <tuple>
#include <variant>

#include "base/fail.hpp"

struct tensord_client {
  tensord::Client client;
};

struct tensord_tensor {
  tensord::Tensor tensor;
};

struct tensord_guard {
  std::variant<tensord::ReadGuard, tensord::WriteGuard> guard;
};

struct tensord_value {
  explicit tensord_value(tensord::Value from) : value(std::move(from)) {
    for (const auto& [key, text] : value.meta()) meta.push_back({key.c_str(), text.c_str()});
  }

  const tensord::Value value;
  std::vector<tensord_meta_entry> meta;
};

namespace tensord::capi {

// Records the message of the exception that is being handled, and returns its code.
tensord_code current_failure();

// How many calls have failed on this thread.
std::uint64_t failures();

template <class Body>
tensord_code attempt(const Body& body) {
  try {
    body();
    return TENSORD_OK;
  } catch (...) {
    return current_failure();
  }
}

template <class T>
T* need(T* pointer, const char* what) {
  if (pointer == nullptr) fail(Code::invalid_argument, what, " is null");
  return pointer;
}

// `make` runs only if there is a place for its result.
template <class T, class Make>
tensord_code produce(T* out, const Make& make) {
  if (out != nullptr) *out = {};
  return attempt([&] {
    need(out, "the pointer for the result");
    *out = make();
  });
}

// The same for a pair of results.
template <class First, class Second, class Make>
tensord_code produce(First* first, Second* second, const Make& make) {
  if (first != nullptr) *first = {};
  if (second != nullptr) *second = {};
  return attempt([&] {
    need(first, "the pointer for the first result");
    need(second, "the pointer for the second result");
    std::tie(*first, *second) = make();
  });
}

template <class T, class Make>
tensord_code produce_if_wanted(T* out, const Make& make) {
  T unwanted;
  return produce(out != nullptr ? out : &unwanted, make);
}

// The handle is allocated before `make` runs, so nothing can fail once `make` has taken over the caller's memory.
template <class Handle, class Make>
tensord_code produce_handle(Handle** out, const Make& make) {
  return produce(out, [&] { return new Handle{make()}; });
}

// Calls the user's function. If it fails, the error has its code, and the message of any call that failed inside it.
template <class Callback>
void call_back(const char* name, const Callback& callback) {
  const std::uint64_t before = failures();
  if (const tensord_code code = callback(); code != TENSORD_OK) {
    fail(static_cast<Code>(code), "the callback ", name, " returned ", code, " (", tensord_code_to_string(code), ")",
         failures() != before ? cat(": ", tensord_last_error()) : "");
  }
}

inline const Client& of(const tensord_client* handle) { return need(handle, "the client")->client; }
inline const Tensor& of(const tensord_tensor* handle) { return need(handle, "the tensor")->tensor; }
inline const Value& of(const tensord_value* handle) { return need(handle, "the value")->value; }

inline const char* or_empty(const char* text) { return text != nullptr ? text : ""; }

template <class T>
std::span<const T> array_of(const T* items, std::size_t count, const char* what) {
  return {count == 0 ? items : need(items, what), count};
}

inline Dims shape_of(const std::int64_t* shape, std::size_t rank) { return array_of(shape, rank, "the shape"); }

DType to_dtype(tensord_dtype dtype);

// Each takes null for the defaults.
Placement from_c(const tensord_placement* given);
ConnectOptions from_c(const tensord_connect_options* given);
WrapOptions from_c(const tensord_wrap_options* given, std::size_t rank);
PutOptions from_c(const tensord_put_options* given);
PatchOptions from_c(const tensord_patch_options* given);
GetOptions from_c(const tensord_get_options* given);
GetOrPutOptions from_c(const tensord_get_or_put_options* given);
LoadOptions from_c(const tensord_load_options* given);
ImportOptions from_c(const tensord_import_options* given);
ShareOptions from_c(const tensord_share_options* given);
SenderOptions from_c(const tensord_sender_options* given);
ReceiverOptions from_c(const tensord_receiver_options* given);
SendOptions from_c(const tensord_send_options* given);

// Each is a copy for tensord_free().
char* owned_text(const std::string& text);
tensord_name_event* owned_event(const NameEvent& event);

}  // namespace tensord::capi
