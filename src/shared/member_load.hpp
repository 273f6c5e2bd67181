#pragma once

#include <atomic>
#include <cstdint>

namespace tensord::shared {

// How much work a member of a group has, in memory that it shares with all its senders. The file starts as zeros. The
// counts only steer the senders' choice, so garbage here costs balance and nothing else.
struct MemberLoad {
  // Each sender raises it before it publishes a message.
  alignas(128) std::atomic<std::uint64_t> given;
  // The member's count of those that it is done with. It corrects that when it has nothing queued, since a sender can
  // die between counting and publishing.
  alignas(128) std::atomic<std::uint64_t> done;

  [[nodiscard]] std::uint64_t outstanding() const {
    const std::uint64_t finished = done.load(std::memory_order_relaxed);
    const auto difference = static_cast<std::int64_t>(given.load(std::memory_order_relaxed) - finished);
    return difference > 0 ? difference : 0;
  }
};

static_assert(sizeof(MemberLoad) == 256);

}  // namespace tensord::shared
