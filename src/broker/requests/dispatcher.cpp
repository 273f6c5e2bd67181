#include "broker/requests/dispatcher.hpp"

#include <cassert>

#include "base/fail.hpp"
#include "wire/failure.hpp"
#include "wire/request_traits.hpp"

namespace tensord::broker {
namespace {

// The server handles Hello, Fork and GetMetrics itself, and only at their proper moments. Any that it passes on is out
// of place, like a request of a later version.
struct OutOfPlace {
  static Outcome serve(Call& /*call*/, std::monostate /*unknown*/) { return refusal(); }
  static Outcome serve(Call& /*call*/, const wire::Hello& /*hello*/) { return refusal(); }
  static Outcome serve(Call& /*call*/, const wire::GetMetrics& /*get*/) { return refusal(); }
  static void serve(ClientId /*client*/, const wire::Fork& /*fork*/) {}

  static wire::Failure refusal() {
    return wire::failure_of(
        Code::unsupported, "this daemon does not know the request, or not at this point; is it older than the client?");
  }
};

template <class Message>
constexpr bool kIsOneWay = wire::kTraitsOf<Message>.delivery == wire::Delivery::one_way;

template <class Part, class Message>
concept Serves = requires(Part& part, std::conditional_t<kIsOneWay<Message>, ClientId, Call&> from,
                          const Message& message) {
  part.serve(from, message);
};

template <class Message, class First, class... Others>
auto& first_to_serve(First& first, Others&... others) {
  if constexpr (Serves<First, Message> || sizeof...(Others) == 0) {
    return first;
  } else {
    return first_to_serve<Message>(others...);
  }
}

template <class Message, class... Parts>
auto& handler_of(const std::tuple<Parts&...>& handlers) {
  static_assert((int{Serves<OutOfPlace, Message>} + ... + int{Serves<Parts, Message>}) == 1,
                "each request needs exactly one handler");
  static constexpr OutOfPlace kOutOfPlace;
  return first_to_serve<Message>(std::get<Parts&>(handlers)..., kOutOfPlace);
}

}  // namespace

void Dispatcher::receive(ClientId client, wire::Request&& request) {
  if (!has_reply(request.call)) {
    const auto serve = [&]<class Message>(const Message& message) {
      if constexpr (kIsOneWay<Message>) handler_of<Message>(handlers_).serve(client, message);
    };
    std::visit(serve, request.call);
  } else if (!once_only_.answer_again(client, request) && !context_.waits().has(client, request.id) &&
             !context_.state().disks.requests.contains({client, request.id})) {
    run({.client = client,
         .id = request.id,
         .message = std::move(request.call),
         .since = context_.now(),
         .arrival = context_.counters().requests,
         .uid = context_.peer_of(client).uid});
  }
}

bool Dispatcher::serve_next_due() {
  std::optional<Call> call = context_.waits().next_due(context_.now());
  if (!call) return false;
  if (call->client == 0) {
    if (std::optional<Wait> wait = fetch_room_.serve(*call)) context_.waits().park(std::move(*call), std::move(*wait));
    return true;
  }
  const auto& on_woken = context_.settings().on_woken;
  if (on_woken) on_woken(&*call);
  run(std::move(*call));
  if (on_woken) on_woken(nullptr);
  return true;
}

void Dispatcher::run(Call&& call) {
  assert(has_reply(call.message));
  const auto serve = [&]<class Message>(const Message& message) -> Outcome {
    if constexpr (kIsOneWay<Message>) {
      return OutOfPlace::refusal();
    } else {
      return handler_of<Message>(handlers_).serve(call, message);
    }
  };
  try {
    Outcome outcome = std::visit(serve, call.message);
    if (auto* result = std::get_if<wire::Result>(&outcome)) return once_only_.answer(call, std::move(*result));
    if (std::holds_alternative<Deferred>(outcome)) return;
    if (const std::uint64_t limit = context_.settings().limits.waits; context_.waits().count(call.uid) >= limit) {
      refuse_at_limit(call.uid, cat(limit, " calls waiting at once"), "waits", "wait for less");
    }
    context_.waits().park(std::move(call), std::get<Wait>(std::move(outcome)));
  } catch (const Error& error) {
    once_only_.answer(call, wire::failure_of(error));  // NOLINT(*-use-after-move)
  }
}

}  // namespace tensord::broker
