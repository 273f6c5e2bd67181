#include "broker/requests/once_only.hpp"

#include <cassert>

#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::broker {
namespace {

constexpr std::uint64_t kMaxAnswerBytes = 64 * kMiB;
// A client keeps this much whatever its user's other clients do.
constexpr std::uint64_t kFewAnswerBytes = 64 * kKiB;

}  // namespace

void OnceOnly::answer(const Call& call, wire::Result result) {
  assert(is_answer_to(call.message, result));
  if (takes_effect(call.message) && !std::holds_alternative<wire::Failure>(result)) keep(call.client, call.id, result);
  context_.output().answers.push_back({call.client, call.id, std::move(result)});
}

void OnceOnly::answer_deferred(ClientId client, RequestId request, wire::Result result) {
  if (!std::holds_alternative<wire::Failure>(result)) keep(client, request, result);
  context_.output().answers.push_back({client, request, std::move(result)});
}

// A client that acknowledges nothing loses its oldest answers.
void OnceOnly::keep(ClientId id, RequestId request, const wire::Result& result) {
  const Client& client = context_.client(id);
  const auto too_large = [&] {
    return client.answer_bytes > kMaxAnswerBytes ||
           (client.answer_bytes > kFewAnswerBytes &&
            context_.state().usage_of(client.peer.uid).answer_bytes > context_.settings().limits.queued_bytes);
  };
  while (client.answers.size() >= wire::kMaxRememberedReplies || too_large()) {
    context_.commit(AnswerForgotten{id, client.answers.begin()->first});
  }
  context_.commit(AnswerKept{id, request, result});
}

bool OnceOnly::answer_again(ClientId client, const wire::Request& request) {
  const auto& answers = context_.client(client).answers;
  const auto kept = answers.find(request.id);
  if (kept == answers.end()) return false;
  // The previous daemon may have died before it had reset the cells of the new buffers.
  if (std::holds_alternative<wire::Grant>(kept->second) ||
      (std::holds_alternative<wire::Grants>(kept->second) && !std::holds_alternative<wire::Borrow>(request.call))) {
    for (const wire::Grant& granted : grants_in(kept->second)) buffer_maker_.reset_cell_later(granted.buffer);
  }
  context_.output().answers.push_back({client, request.id, kept->second});
  return true;
}

void OnceOnly::acknowledge(ClientId client, const std::vector<RequestId>& received) {
  const auto& answers = context_.client(client).answers;
  for (const RequestId request : received) {
    if (answers.contains(request)) context_.commit(AnswerForgotten{client, request});
  }
}

bool OnceOnly::take_one_way(ClientId client, std::uint64_t number) {
  if (number <= context_.client(client).last_one_way) return false;
  context_.commit(NoticeTaken{client, number});
  return true;
}

}  // namespace tensord::broker
