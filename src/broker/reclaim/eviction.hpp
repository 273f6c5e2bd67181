#pragma once

#include <deque>

#include "broker/objects/limit_evictor.hpp"
#include "broker/reclaim/shortfall.hpp"
#include "broker/state/oldest_first.hpp"

namespace tensord::broker {

// The choice of the names that leave memory for one lack: the least recently used that nobody holds, and none unless
// that is enough. There may be millions to look at, so each call does a bounded part of the work, and other events may
// come in between.
class Eviction {
 public:
  enum class Search { unfinished, enough, not_enough };

  Eviction(const Context& context, LimitEvictor& names, const Lack& lack)
      : context_(context), names_(names), uid_(lack.uid), shortfall_(context.state(), lack), began_(context.now()) {}

  // One that has grown large goes to Settings::dispose in the end.
  static std::shared_ptr<Eviction> begin(const Context& context, LimitEvictor& names, const Lack& lack);

  Search search_some();
  // After a search that has found enough. It leaves out the names that have been used since.
  LimitEvictor::Victims take_some();
  [[nodiscard]] bool has_more() const { return !candidates_.empty(); }

  // The latest spill of its names, or 0.
  ChangeId spill = 0;

 private:
  void consider(const OldestFirst::Use& use);

  const Context& context_;
  LimitEvictor& names_;
  const Uid uid_;
  Shortfall shortfall_;
  const Nanos began_;
  OldestFirst::Use last_seen_;
  std::deque<OldestFirst::Use> candidates_;
  std::map<BufferId, std::uint32_t> refs_lost_;
};

}  // namespace tensord::broker
