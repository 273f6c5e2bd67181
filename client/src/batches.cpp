// The client's calls for many names at once. A daemon without the feature is asked for one name after another.

#include <algorithm>

#include "connection/time_limit.hpp"
#include "session/client_state.hpp"
#include "values/put_batch.hpp"
#include "values/value_codec.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord {

using detail::ClientState;
using detail::Response;
using detail::Session;

namespace {

// As many of the names from `first` on as one request takes.
std::vector<std::string> next_names(const std::vector<std::string>& names, std::size_t first) {
  const auto rest = std::span(names).subspan(first, std::min(names.size() - first, wire::kMaxBatch));
  return {rest.begin(), rest.end()};
}

template <class Request>
std::vector<std::uint64_t> ask_for_revisions(Session& session, const std::vector<std::string>& names,
                                             std::size_t first) {
  std::vector<std::uint64_t> revisions = session.ask<wire::Revisions>(Request{next_names(names, first)}).revisions;
  detail::require_some_served(revisions.size(), names.size() - first);
  return revisions;
}

void receive_values(Session& session, Response& response, std::vector<std::optional<Value>>& values) {
  const wire::FoundMany& found = response.as<wire::FoundMany>();
  const std::vector<detail::StorageRef> parts = detail::receive_parts(session, found.grants, response);
  std::span<const detail::StorageRef> rest = parts;
  for (const wire::FoundItem& item : found.items) {
    if (item.parts > rest.size()) fail(Code::system, "the daemon's reply lacks buffers");
    values.emplace_back();
    if (item.parts != 0) values.back() = detail::decode_content(item.content, rest.first(item.parts), item.revision);
    rest = rest.subspan(item.parts);
  }
}

std::vector<std::optional<Value>> get_values(Session& session, const std::vector<std::string>& names, bool peek) {
  for (const std::string& name : names) wire::check_name(name);
  std::vector<std::optional<Value>> values;
  values.reserve(names.size());
  while (values.size() < names.size()) {
    const std::size_t first = values.size();
    if (session.has_feature(wire::kBatches)) {
      Response response = session.call(wire::GetMany{next_names(names, first), peek});
      receive_values(session, response, values);
      detail::require_some_served(values.size() - first, names.size() - first);
    } else {
      Response response = session.call(wire::Get{names[first]});
      values.emplace_back();
      if (!response.failed_with(Code::not_found)) values.back() = receive_value(session, response);
    }
  }
  return values;
}

[[noreturn]] void fail_after(const Error& error, std::size_t done, std::size_t all, std::string_view verb) {
  if (done == 0) throw Error(error);
  fail(error.code(), error.what(), "; the first ", done, " of the ", all, " names have been ", verb);
}

}  // namespace

Value Client::peek(std::string_view name) const {
  std::optional<Value> value = std::move(get_values(ClientState::of(*this).session(), {std::string(name)}, true)[0]);
  if (!value) throw wire::no_such_name(name);
  return std::move(*value);
}

std::vector<std::uint64_t> Client::put_many(const std::vector<std::pair<std::string, Value>>& values,
                                            const PutOptions& options, Persist persist) const {
  ClientState& state = ClientState::of(*this);
  std::ignore = state.session();  // Also an empty batch fails on a closed client.
  for (const auto& [name, value] : values) wire::check_name(name);
  const detail::TimeLimit limit(options.placement.timeout);
  detail::PutBatch batch(options, persist);
  try {
    for (const auto& [name, value] : values) batch.add(session_for(state, value), name, value);
    batch.publish();
  } catch (const Error& error) {
    fail_after(error, batch.revisions().size(), values.size(), "put");
  }
  return batch.revisions();
}

std::vector<std::optional<Value>> Client::get_many(const std::vector<std::string>& names) const {
  return get_values(ClientState::of(*this).session(), names, false);
}

std::vector<bool> Client::contains_many(const std::vector<std::string>& names) const {
  Session& session = ClientState::of(*this).session();
  for (const std::string& name : names) wire::check_text("name", name);
  std::vector<bool> found;
  while (found.size() < names.size()) {
    if (session.has_feature(wire::kBatches)) {
      for (const std::uint64_t revision : ask_for_revisions<wire::ContainsMany>(session, names, found.size()))
        found.push_back(revision != 0);
    } else {
      found.push_back(contains(names[found.size()]));
    }
  }
  return found;
}

std::size_t Client::remove_many(const std::vector<std::string>& names) const {
  Session& session = ClientState::of(*this).session();
  for (const std::string& name : names) wire::check_name(name);
  std::size_t done = 0;
  std::size_t removed = 0;
  try {
    while (done < names.size()) {
      if (session.has_feature(wire::kBatches)) {
        const std::vector<std::uint64_t> revisions = ask_for_revisions<wire::RemoveMany>(session, names, done);
        removed += revisions.size() - std::ranges::count(revisions, 0);
        done += revisions.size();
      } else {
        Response response = session.call(wire::Remove{names[done]});
        if (!response.failed_with(Code::not_found)) {
          response.as<wire::Done>();
          ++removed;
        }
        ++done;
      }
    }
  } catch (const Error& error) {
    fail_after(error, done, names.size(), "removed");
  }
  return removed;
}

}  // namespace tensord
