#pragma once

#include <array>
#include <span>
#include <type_traits>

#include "wire/messages.hpp"

// What each request is, in one table that the client, the daemon and the broker all read.
//
// A request without a row does not compile, and neither does one that the broker has no handler for. Every column must
// be filled in, so no property can be forgotten.
namespace tensord::wire {

enum class Delivery {
  call,     // It has a reply, and so needs an id.
  one_way,  // It has no reply. It normally travels on the lifeline, where it survives a restart.
  either,   // It has a reply on a connection, and none on the lifeline.
};

enum class Effect {
  repeatable,   // Serving it twice is as good as serving it once.
  once,         // Its reply is kept until the client acknowledges it, and a retry gets that reply again.
  cancellable,  // The same, and a Cancel takes back what the reply gave.
};

enum class Descriptors {
  none,   // A reply may still bring those of the buffers that it names.
  sends,  // They come with the request.
  asks,   // They are the point of its reply, which is refused if they cannot be sent.
};

enum class Buffers {
  unchanged,  // The caller's buffers stay as private as they were.
  shared,     // It may share or freeze them, so a caller that gives up no longer knows who holds them.
};

struct RequestTraits {
  std::size_t request;  // Its index in Call.
  Delivery delivery;
  Effect effect;
  Descriptors descriptors;
  Buffers buffers;
  // What it is answered with unless it fails: a bit for each index in Result.
  std::uint64_t results;
};

namespace table {

template <class Message, class... Choices>
constexpr std::size_t index_in(const std::variant<Choices...>* /*variant*/) {
  static_assert((std::is_same_v<Message, Choices> || ...), "the message is missing from wire::Call or wire::Result");
  std::size_t index = 0;
  static_cast<void>(((!std::is_same_v<Message, Choices> && ++index != 0) && ...));
  return index;
}

static_assert(std::variant_size_v<Result> <= 64);
template <class... Results>
inline constexpr std::uint64_t kBitsOf = (0 | ... |
                                          (std::uint64_t{1} << index_in<Results>(static_cast<Result*>(nullptr))));

template <class Message>
concept BringsHolds = std::is_same_v<Message, Grant> || requires(Message message) {
  message.grants;
};

template <class Message, Delivery delivery, Effect effect, Descriptors descriptors, Buffers buffers, class... Results>
constexpr RequestTraits row() {
  static_assert(effect == Effect::cancellable || !(BringsHolds<Results> || ...), "a Cancel must release new holds");
  static_assert(delivery != Delivery::one_way || sizeof...(Results) == 0, "a one-way request has no result");
  static_assert(delivery == Delivery::call || effect == Effect::repeatable, "the lifeline keeps no replies");
  return {index_in<Message>(static_cast<Call*>(nullptr)), delivery, effect, descriptors, buffers, kBitsOf<Results...>};
}

constexpr auto rows() {
  using enum Delivery;
  using enum Effect;
  using enum Descriptors;
  using enum Buffers;
  // clang-format off
  return std::array{
      //  request         delivery effect       descriptors, buffers, results
      row<std::monostate, call,    repeatable,  none,  unchanged>(),
      row<Hello,          call,    repeatable,  sends, unchanged, Welcome>(),
      row<Fork,           one_way, repeatable,  sends, unchanged>(),
      row<Cancel,         one_way, repeatable,  none,  unchanged>(),
      row<Allocate,       call,    cancellable, none,  unchanged, Grant, Grants>(),
      row<Release,        one_way, repeatable,  none,  unchanged>(),
      row<Open,           call,    repeatable,  asks,  unchanged, Opened>(),
      row<Put,            call,    once,        none,  shared,    Published, WritableElsewhere>(),
      row<Get,            call,    cancellable, none,  unchanged, Found, Elected>(),
      row<Resign,         one_way, repeatable,  none,  unchanged>(),
      row<Remove,         call,    once,        none,  unchanged, Done>(),
      row<Share,          call,    once,        none,  shared,    Done>(),
      row<Claim,          call,    cancellable, none,  unchanged, Found>(),
      row<CountHolders,   call,    repeatable,  none,  unchanged, Holders>(),
      row<Reclaim,        call,    repeatable,  none,  unchanged, Done>(),
      row<SetGradient,    call,    once,        none,  shared,    Done>(),
      row<GetGradient,    call,    cancellable, none,  unchanged, Found, Done>(),
      row<Trim,           call,    repeatable,  none,  unchanged, Trimmed>(),
      row<ListNames,      call,    repeatable,  none,  unchanged, Names>(),
      row<ListPools,      call,    repeatable,  none,  unchanged, Pools>(),
      row<ListClients,    call,    repeatable,  none,  unchanged, Clients>(),
      row<GetStatus,      call,    repeatable,  none,  unchanged, Status>(),
      row<Join,           call,    cancellable, none,  unchanged, Joined>(),
      row<Leave,          either,  repeatable,  none,  unchanged, Done>(),
      row<ListLinks,      call,    repeatable,  none,  unchanged, Links>(),
      row<OpenLink,       call,    repeatable,  asks,  unchanged, LinkOpened>(),
      row<Freeze,         call,    repeatable,  none,  shared,    Done, WritableElsewhere>(),
      row<Inspect,        call,    repeatable,  asks,  unchanged, Inspected>(),
      row<Borrow,         call,    cancellable, none,  unchanged, Grants>(),
      row<ListChannels,   call,    repeatable,  none,  unchanged, Channels>(),
      row<Import,         call,    cancellable, sends, unchanged, Grant>(),
      row<AwaitReturns,   call,    repeatable,  none,  unchanged, Returns>(),
      row<GetMetrics,     call,    repeatable,  none,  unchanged, Metrics>(),
      row<Expire,         one_way, repeatable,  none,  unchanged>(),
      row<PutMany,        call,    once,        none,  shared,    Revisions, WritableElsewhere>(),
      row<GetMany,        call,    cancellable, none,  unchanged, FoundMany>(),
      row<ContainsMany,   call,    repeatable,  none,  unchanged, Revisions>(),
      row<RemoveMany,     call,    once,        none,  unchanged, Revisions>(),
      row<Pin,            call,    repeatable,  none,  unchanged, Pinned>(),
      row<Persist,        call,    once,        none,  unchanged, Done>(),
      row<Watch,          call,    repeatable,  none,  unchanged, NameChanges>(),
      row<Unwatch,        one_way, repeatable,  none,  unchanged>(),
      row<ListHolds,      call,    repeatable,  none,  unchanged, HoldList>(),
  };
  // clang-format on
}

inline constexpr auto kRows = rows();

constexpr bool has_a_row_for_each_request() {
  std::size_t next = 0;
  for (const RequestTraits& traits : kRows) {
    if (traits.request != next++) return false;
  }
  return next == std::variant_size_v<Call>;
}
static_assert(has_a_row_for_each_request(), "each request needs a row in this table, in the order of wire::Call");

// The results of the requests that have this value in this column.
template <class Column>
constexpr std::uint64_t results_where(Column RequestTraits::*column, Column value) {
  std::uint64_t results = 0;
  for (const RequestTraits& traits : kRows) results |= traits.*column == value ? traits.results : 0;
  return results;
}

inline constexpr std::uint64_t kForDescriptors = results_where(&RequestTraits::descriptors, Descriptors::asks);
static_assert((kForDescriptors & (results_where(&RequestTraits::descriptors, Descriptors::none) |
                                  results_where(&RequestTraits::descriptors, Descriptors::sends))) == 0,
              "a request that asks for descriptors needs a result of its own");

}  // namespace table

template <class Message>
inline constexpr RequestTraits kTraitsOf = table::kRows[table::index_in<Message>(static_cast<Call*>(nullptr))];

inline const RequestTraits& traits_of(const Call& call) { return table::kRows[call.index()]; }

inline bool has_reply(const Call& call) { return traits_of(call).delivery != Delivery::one_way; }
inline bool may_use_lifeline(const Call& call) { return traits_of(call).delivery != Delivery::call; }
inline bool takes_effect(const Call& call) { return traits_of(call).effect != Effect::repeatable; }
inline bool carries_descriptors(const Call& call) { return traits_of(call).descriptors == Descriptors::sends; }
inline bool shares_buffers(const Call& call) { return traits_of(call).buffers == Buffers::shared; }

// Whether the table allows this answer to the request.
inline bool is_answer_to(const Call& call, const Result& result) {
  return ((traits_of(call).results | table::kBitsOf<Failure>) >> result.index() & 1) != 0;
}

// A reply is kept, and sent, without its request. So the rest is asked of results.

// Whether a Cancel may have to take this kind of result back.
template <class Message>
inline constexpr bool kIsCancellable = (table::results_where(&RequestTraits::effect, Effect::cancellable) &
                                        table::kBitsOf<Message>) != 0;

// Whether it is useless without its descriptors. An Inspect insists on them only when it asks `again`.
inline bool is_for_descriptors(const Result& result) {
  if (const auto* inspected = std::get_if<Inspected>(&result)) return inspected->again;
  return (table::kForDescriptors >> result.index() & 1) != 0;
}

// The new holds that it brings.
inline std::span<const Grant> grants_in(const Result& result) {
  const auto find = []<class Message>(const Message& message) -> std::span<const Grant> {
    if constexpr (std::is_same_v<Message, Grant>) {
      return {&message, 1};
    } else if constexpr (table::BringsHolds<Message>) {
      return message.grants;
    } else {
      return {};
    }
  };
  return std::visit(find, result);
}

}  // namespace tensord::wire
