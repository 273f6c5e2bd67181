#include "broker/allocation/fetch_room.hpp"

#include "wire/failure.hpp"

namespace tensord::broker {

std::optional<Wait> FetchRoom::serve(Call& call) {
  try {
    return add_buffers(call);
  } catch (const Error& error) {
    fetches_.finish(call.id, wire::failure_of(error), false);
    return std::nullopt;
  }
}

std::optional<Wait> FetchRoom::add_buffers(Call& call) {
  constexpr std::size_t kMostAtOnce = 1024;
  const std::uint64_t revision = call.id;
  const auto& fetches = context_.state().disks.fetches;
  for (std::size_t added = 0; added < kMostAtOnce; ++added) {
    // Making room for a part can drop any copy, this one too.
    const Copy* copy = fetches_.copy_for(revision);
    const std::size_t parts = fetches.contains(revision) ? fetches.at(revision).size() : 0;
    if (copy == nullptr) {
      fetches_.finish(revision, std::nullopt, false);
      return std::nullopt;
    }
    if (parts == copy->lengths.size()) {
      context_.output().reads.push_back({copy->pool, revision});
      return std::nullopt;
    }
    const std::uint64_t length = copy->lengths[parts];
    const std::variant<Spot, Wait> room = allocator_.find_room(call, copy->pool, length, 0);
    if (const auto* wait = std::get_if<Wait>(&room)) return *wait;
    context_.commit(FetchExtended{revision, buffer_maker_.make_unheld(call.uid, length, std::get<Spot>(room))});
  }
  return context_.next_turn();
}

}  // namespace tensord::broker
