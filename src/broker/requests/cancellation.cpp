#include "broker/requests/cancellation.hpp"

#include "wire/request_traits.hpp"

namespace tensord::broker {

void Cancellation::serve(ClientId client, const wire::Cancel& cancel) {
  context_.waits().drop(client, cancel.id);
  const auto& answers = context_.client(client).answers;
  const auto kept = answers.find(cancel.id);
  if (kept == answers.end()) return;
  std::visit(
      [&]<class Result>(const Result& result) {
        if constexpr (wire::kIsCancellable<Result>) take_back(client, result);
      },
      kept->second);
  context_.commit(AnswerForgotten{client, cancel.id});
}

void Cancellation::release(ClientId client, const std::vector<wire::Grant>& grants) {
  for (const wire::Grant& grant : grants) holds_.release(client, grant.hold);
}

}  // namespace tensord::broker
