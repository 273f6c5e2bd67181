#pragma once

#include "broker/allocation/buffer_maker.hpp"
#include "broker/allocation/room_maker.hpp"
#include "broker/objects/limit_evictor.hpp"
#include "broker/reports/holder_report.hpp"

namespace tensord::broker {

// Serves Allocate. It tries pooled memory, then new memory, then what the RoomMaker can take from others, and then
// waits. No buffer goes beyond a quota or a capacity, and the error of a full pool says who fills it.
class Allocator {
 public:
  Allocator(Context& context, const Access& access, const Limits& limits, Segments& segments,
            const Placement& placement, const HolderReport& holders, BufferMaker& buffer_maker, RoomMaker& room_maker,
            LimitEvictor& limit_evictor)
      : context_(context),
        access_(access),
        limits_(limits),
        segments_(segments),
        placement_(placement),
        holders_(holders),
        buffer_maker_(buffer_maker),
        room_maker_(room_maker),
        limit_evictor_(limit_evictor) {}

  Outcome serve(Call& call, const wire::Allocate& allocate);
  // For a buffer of the call's user, which must be made there at once. Throws when the call's time is up.
  std::variant<Spot, Wait> find_room(Call& call, PoolId pool, std::uint64_t length, Nanos timeout);

 private:
  using Refusal = std::optional<wire::Failure>;

  void require_that_it_can_ever_fit(const Demand& demand) const;
  RoomMaker::Result attempt(Call& call, const Demand& demand);
  RoomMaker::Result add_segment(Call& call, const Demand& demand, const Refusal& refusal);
  RoomMaker::Result add_range(Call& call, const Demand& demand, const Refusal& refusal);
  wire::Result grant(const Call& call, const wire::Allocate& allocate, Spot spot);
  [[nodiscard]] std::optional<Place> place_for_spare(ClientId client, const wire::Grant& first) const;
  [[nodiscard]] Wait wait_for_room(const Call& call, Nanos timeout, const Demand& demand,
                                   const Shortage& shortage) const;

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  Segments& segments_;
  const Placement& placement_;
  const HolderReport& holders_;
  BufferMaker& buffer_maker_;
  RoomMaker& room_maker_;
  LimitEvictor& limit_evictor_;
};

}  // namespace tensord::broker
