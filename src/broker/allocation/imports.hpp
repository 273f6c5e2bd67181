#pragma once

#include "broker/allocation/buffer_maker.hpp"
#include "broker/objects/limit_evictor.hpp"
#include "broker/reclaim/descriptor_room.hpp"
#include "broker/reclaim/reclaimer.hpp"
#include "broker/reports/holder_report.hpp"

namespace tensord::broker {

// Memory that a client brings. It is a segment of one buffer that is tainted from the start, so it is never given out
// again and is retired with its last holder. Its owner learns of that through a watcher, which is another client.
class Imports {
 public:
  Imports(Context& context, const Access& access, const Limits& limits, Segments& segments, const Holds& holds,
          Reclaimer& reclaimer, const HolderReport& holders, BufferMaker& buffer_maker, LimitEvictor& limit_evictor,
          DescriptorRoom& descriptor_room)
      : context_(context),
        access_(access),
        limits_(limits),
        segments_(segments),
        holds_(holds),
        reclaimer_(reclaimer),
        holders_(holders),
        buffer_maker_(buffer_maker),
        limit_evictor_(limit_evictor),
        descriptor_room_(descriptor_room) {}

  // It never waits, because the server has the descriptor only during this event.
  Outcome serve(Call& call, const wire::Import& import);
  Outcome serve(Call& call, const wire::AwaitReturns& await);

 private:
  [[nodiscard]] ClientId watcher_of(const wire::Import& import) const;
  void make_room(Call& call, const wire::Import& import);
  [[nodiscard]] std::string shortage_for(const Call& call, const wire::Import& import) const;

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  Segments& segments_;
  const Holds& holds_;
  Reclaimer& reclaimer_;
  const HolderReport& holders_;
  BufferMaker& buffer_maker_;
  LimitEvictor& limit_evictor_;
  DescriptorRoom& descriptor_room_;
};

}  // namespace tensord::broker
