#include "wire/codec.hpp"

#include <google/protobuf/arena.h>
#include <boost/preprocessor/seq/for_each.hpp>
#include <boost/preprocessor/seq/for_each_i.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>

#include <array>
#include <climits>

#include "base/fail.hpp"
#include "tensord.pb.h"

namespace tensord::wire {
namespace {

// store() copies a struct, or one of its fields, into its protobuf twin. load() moves it back.

template <class T>
concept Scalar = std::is_arithmetic_v<T>;

void store(const std::string& from, std::string& to) { to = from; }
void load(std::string& from, std::string& to) { to = std::move(from); }

template <Scalar T, class Field>
void store(const std::vector<T>& from, google::protobuf::RepeatedField<Field>& to) {
  to.Add(from.begin(), from.end());
}
template <Scalar T, class Field>
void load(google::protobuf::RepeatedField<Field>& from, std::vector<T>& to) {
  to.assign(from.begin(), from.end());
}

using TextMap = google::protobuf::Map<std::string, std::string>;
void store(const std::map<std::string, std::string>& from, TextMap& to) { to.insert(from.begin(), from.end()); }
void load(TextMap& from, std::map<std::string, std::string>& to) {
  for (const auto& entry : from) to.emplace(entry.first, entry.second);
}

// These two need the overloads of every message, and are defined below them.
template <class T, class Field>
void store(const std::vector<T>& from, google::protobuf::RepeatedPtrField<Field>& to);
template <class T, class Field>
void load(google::protobuf::RepeatedPtrField<Field>& from, std::vector<T>& to);

template <class T>
bool is_empty(const T& value) {
  if constexpr (requires { value.empty(); }) return value.empty();
  return false;
}

// The lambdas make `if constexpr` discard the accessor that a field does not have.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define STORE_FIELD(r, unused, field)                       \
  [](const auto& value, auto& proto) {                      \
    if constexpr (Scalar<std::decay_t<decltype(value)>>) {  \
      proto.BOOST_PP_CAT(set_, field)(value);               \
    } else if (!is_empty(value)) {                          \
      store(value, *proto.BOOST_PP_CAT(mutable_, field)()); \
    }                                                       \
  }(from.field, to);
#define LOAD_FIELD(r, unused, field)                       \
  [](auto& proto, auto& value) {                           \
    if constexpr (Scalar<std::decay_t<decltype(value)>>) { \
      value = proto.field();                               \
    } else if (!is_empty(proto.field())) {                 \
      load(*proto.BOOST_PP_CAT(mutable_, field)(), value); \
    }                                                      \
  }(from, to.field);
#define STORE_CHOICE(r, member, index, field) \
  if (const auto* value = std::get_if<(index) + 1>(&from.member)) store(*value, *to.BOOST_PP_CAT(mutable_, field)());
#define LOAD_CHOICE(r, member, index, field) \
  if (from.BOOST_PP_CAT(has_, field)()) load(*from.BOOST_PP_CAT(mutable_, field)(), to.member.emplace<(index) + 1>());

#define FIELDS(step, ...) BOOST_PP_SEQ_FOR_EACH(step, , BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__))
#define CHOICES(step, member, ...) BOOST_PP_SEQ_FOR_EACH_I(step, member, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__))

#define MESSAGE(Type, ...)                                                        \
  void store(const Type& from, v1::Type& to) { FIELDS(STORE_FIELD, __VA_ARGS__) } \
  void load(v1::Type& from, Type& to) { FIELDS(LOAD_FIELD, __VA_ARGS__) }
#define EMPTY_MESSAGE(Type)             \
  void store(const Type&, v1::Type&) {} \
  void load(v1::Type&, Type&) {}
// A message with a oneof, whose choices are listed in the order of its variant.
#define ENVELOPE(Type, member, choices, ...)                                \
  void store(const Type& from, v1::Type& to) {                              \
    FIELDS(STORE_FIELD, __VA_ARGS__) CHOICES(STORE_CHOICE, member, choices) \
  }                                                                         \
  void load(v1::Type& from, Type& to) { FIELDS(LOAD_FIELD, __VA_ARGS__) CHOICES(LOAD_CHOICE, member, choices) }
// NOLINTEND(bugprone-macro-parentheses)

EMPTY_MESSAGE(Done)
MESSAGE(Failure, code, message)
MESSAGE(Hello, version, features, secret, resume)
MESSAGE(Pool, name, memory, readable, writable, device)
MESSAGE(Welcome, version, features, pools)
MESSAGE(Fork, secret, number, first_loan, loans)
MESSAGE(Cancel, id)
MESSAGE(Expire, id)
MESSAGE(Allocate, pool, length, timeout, spares)
MESSAGE(Grant, hold, buffer, pool, segment, offset, length, size, cell, writable, frozen, zeroed)
MESSAGE(Grants, grants)
MESSAGE(Attachment, segment, pool, size, writable, shm_name, keeps_memory, sparse)
MESSAGE(Pin, hold)
MESSAGE(Pinned, offset, size)
MESSAGE(Open, hold)
MESSAGE(Opened, grant)
MESSAGE(Import, pool, size, writable, watcher)
MESSAGE(AwaitReturns, taken, timeout)
MESSAGE(Returns, segments)
MESSAGE(Release, holds)
MESSAGE(CountHolders, hold)
MESSAGE(Holders, others, own)
MESSAGE(Reclaim, hold, timeout)
MESSAGE(Trim, pool)
MESSAGE(Trimmed, bytes)
MESSAGE(Content, bundle, tensors, index, index_in_buffer, annotations)
MESSAGE(Index, keys, key_lengths, parts, dtypes, ranks, offsets, flags, bases, shapes, strides, images)
MESSAGE(Annotations, meta, path, real_path, fingerprint, revision)
MESSAGE(Value, holds, content)
MESSAGE(Found, grants, content, revision)
MESSAGE(Put, name, value, writable, conditional, replace_up_to, ttl, evictable, persist, exactly, keep_retention)
MESSAGE(Persist, name, revision)
MESSAGE(Published, revision)
MESSAGE(WritableElsewhere, parts)
MESSAGE(Get, name, newer_than, timeout, writable, elect)
MESSAGE(Elected, name)
MESSAGE(Resign, name)
MESSAGE(Remove, name)
MESSAGE(PutMany, puts)
MESSAGE(GetMany, names, peek)
MESSAGE(ContainsMany, names)
MESSAGE(RemoveMany, names)
MESSAGE(Revisions, revisions)
MESSAGE(FoundItem, parts, content, revision)
MESSAGE(FoundMany, grants, items)
MESSAGE(Watch, watch, position, prefix, timeout)
MESSAGE(NameChange, name, revision)
MESSAGE(NameChanges, position, changes, more)
MESSAGE(Unwatch, watch)
MESSAGE(Share, ticket, value, ttl, claims, sponsor)
MESSAGE(Claim, ticket)
MESSAGE(SetGradient, hold, base, value)
MESSAGE(GetGradient, hold, base)
MESSAGE(ListNames, prefix, after, exact, held_by)
MESSAGE(NameRecord, name, pool, revision, bytes, writable, owner, age, content, ttl, evictable, persistent,
        only_on_disk, held)
MESSAGE(Names, names, next)
EMPTY_MESSAGE(ListPools)
MESSAGE(PoolRecord, name, memory, capacity_bytes, reserved_bytes, used_bytes, buffers, pooled_bytes, padding_bytes,
        hits, misses, returned)
MESSAGE(Pools, pools)
MESSAGE(ListClients, holding)
MESSAGE(ClientRecord, id, pid, uid, command, buffers, held_bytes, cached_bytes, age)
MESSAGE(Clients, clients)
MESSAGE(ListHolds, pid, client, slot)
MESSAGE(HoldRecord, buffer, bytes, age, former_name, former_revision)
MESSAGE(HoldList, holds, client, slot)
EMPTY_MESSAGE(GetMetrics)
MESSAGE(Metrics, text)
EMPTY_MESSAGE(GetStatus)
MESSAGE(Status, pid, version, uptime, clients, names, tickets, waiting, requests)
MESSAGE(Join, channel, receiver, latest, depth, max_held, streams, group)
MESSAGE(Joined, end)
MESSAGE(Leave, end, link)
MESSAGE(ListLinks, end)
MESSAGE(LinkRecord, link, closed, latest, depth, max_held, readable, blocking, allowances, streams, group)
MESSAGE(Links, links, ever_linked, lost)
MESSAGE(OpenLink, end, link)
MESSAGE(LinkOpened, end, link)
MESSAGE(Freeze, holds)
MESSAGE(Inspect, lane, buffer, again)
MESSAGE(Inspected, grant, again)
MESSAGE(Borrow, lane, buffers)
EMPTY_MESSAGE(ListChannels)
MESSAGE(EndRecord, channel, end, client, pid, uid, command, age, receiver, latest, depth, messages, queued, kept,
        dropped, group)
MESSAGE(Channels, ends)

#define CALLS                                                                                                      \
  hello, fork, cancel, allocate, release, open, put, get, resign, remove, share, claim, count_holders, reclaim,    \
      set_gradient, get_gradient, trim, list_names, list_pools, list_clients, get_status, join, leave, list_links, \
      open_link, freeze, inspect, borrow, list_channels, import, await_returns, get_metrics, expire, put_many,     \
      get_many, contains_many, remove_many, pin, persist, watch, unwatch, list_holds
#define RESULTS                                                                                                     \
  failure, done, welcome, grant, opened, published, writable_elsewhere, found, elected, holders, trimmed, names,    \
      pools, clients, status, grants, joined, links, link_opened, inspected, channels, returns, metrics, revisions, \
      found_many, pinned, name_changes, hold_list
ENVELOPE(Request, call, CALLS, id, received, descriptors)
ENVELOPE(Reply, result, RESULTS, id, attachments, retired)

template <class T, class Field>
void store(const std::vector<T>& from, google::protobuf::RepeatedPtrField<Field>& to) {
  for (const T& value : from) store(value, *to.Add());
}
template <class T, class Field>
void load(google::protobuf::RepeatedPtrField<Field>& from, std::vector<T>& to) {
  to.reserve(from.size());
  for (Field& value : from) load(value, to.emplace_back());
}

template <class Message>
using ProtoOf = std::conditional_t<
    std::is_same_v<Message, Request>, v1::Request,
    std::conditional_t<std::is_same_v<Message, Reply>, v1::Reply,
                       std::conditional_t<std::is_same_v<Message, Index>, v1::Index, v1::Annotations>>>;

// A message's protobuf twin, on an arena that starts on the stack.
template <class Message>
class Twin {
 public:
  using Proto = ProtoOf<Message>;

  Twin() : arena_(block_.data(), block_.size()) {}
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  Proto& make() { return *google::protobuf::Arena::Create<Proto>(&arena_); }
#else
  Proto& make() { return *google::protobuf::Arena::CreateMessage<Proto>(&arena_); }
#endif

 private:
  alignas(8) std::array<char, 2048> block_;
  google::protobuf::Arena arena_;
};

}  // namespace

template <class Message>
void encode(const Message& message, std::string& out) {
  Twin<Message> twin;
  auto& proto = twin.make();
  store(message, proto);
  if (!proto.AppendToString(&out)) fail(Code::invalid_argument, "a message must have less than 2 GiB");
}

template <class Message>
bool decode(std::string_view bytes, Message& message) {
  Twin<Message> twin;
  auto& proto = twin.make();
#if GOOGLE_PROTOBUF_VERSION < 4022000
  // Or whoever sends a string that is not UTF-8 gets a line into this process's standard error.
  const google::protobuf::LogSilencer silence;
#endif
  if (bytes.size() > INT_MAX || !proto.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return false;
  load(proto, message);
  return true;
}

template void encode(const Request&, std::string&);
template void encode(const Reply&, std::string&);
template void encode(const Index&, std::string&);
template void encode(const Annotations&, std::string&);
template bool decode(std::string_view, Request&);
template bool decode(std::string_view, Reply&);
template bool decode(std::string_view, Index&);
template bool decode(std::string_view, Annotations&);

}  // namespace tensord::wire
