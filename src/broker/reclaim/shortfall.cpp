#include "broker/reclaim/shortfall.hpp"

#include "broker/policy/limits.hpp"

namespace tensord::broker {

Shortfall::Shortfall(const State& state, const Lack& lack)
    : state_(state), lack_(lack), oldest_bytes_left_(lack.gap != 0 ? std::min(lack.gap, lack.room) : lack.room) {}

bool Shortfall::eases_quota(const Buffer& buffer) const {
  return lack_.quota > 0 && buffer.pool == lack_.pool && buffer.charged_to == lack_.uid;
}

bool Shortfall::eases_own_segments(const Buffer& buffer) const {
  return lack_.own_segments > 0 && buffer.charged_to == lack_.uid &&
         buffer.size == state_.segments.at(buffer.place.segment).size;
}

bool Shortfall::eases_anyones(const Buffer& buffer) const {
  return lack_.segments > 0 || (lack_.room > 0 && buffer.pool == lack_.pool);
}

bool Shortfall::eased_by(const Buffer& buffer, Uid owner) const {
  return eases_anyones(buffer) || (owner == lack_.uid && (eases_quota(buffer) || eases_own_segments(buffer)));
}

void Shortfall::free(BufferId id) {
  const Buffer& buffer = state_.buffers.at(id);
  if (eases_quota(buffer)) {
    lack_.quota = excess(lack_.quota, buffer.size);
    needed_.insert(id);
  }
  if (eases_own_segments(buffer)) {
    --lack_.own_segments;
    needed_.insert(id);
  }
  if (!eases_anyones(buffer)) return;
  const bool in_pool = buffer.pool == lack_.pool;
  if (in_pool && oldest_bytes_left_ > 0) {
    oldest_bytes_left_ = excess(oldest_bytes_left_, buffer.size);
    needed_.insert(id);
  }

  const Segment& segment = state_.segments.at(buffer.place.segment);
  std::vector<BufferId>& freed = freed_[buffer.place.segment];
  freed.push_back(id);
  if (freed.size() == segment.buffers) {
    if (in_pool) lack_.room = excess(lack_.room, segment.size);
    lack_.segments = excess(lack_.segments, 1);
    needed_.insert(freed.begin(), freed.end());
  } else if (in_pool && lack_.gap != 0 && !segment.tainted) {
    gap_ = gap_opened_by(buffer);
    if (gap_) lack_.room = lack_.segments = 0;
  }
}

std::optional<Place> Shortfall::gap_opened_by(const Buffer& buffer) {
  // A cache of equal values never pays for the copy.
  if (buffer.size >= lack_.gap) return buffer.place;
  if (!gaps_) gaps_ = state_.pools[buffer.pool].gaps;
  gaps_->add(buffer.place, buffer.size);
  return gaps_->find(lack_.gap);
}

std::set<BufferId> Shortfall::buffers_to_free() const {
  std::set<BufferId> buffers = needed_;
  const auto beside_gap = gap_ ? freed_.find(gap_->segment) : freed_.end();
  if (!gap_ || beside_gap == freed_.end()) return buffers;
  for (const BufferId id : beside_gap->second) {
    const Buffer& buffer = state_.buffers.at(id);
    if (buffer.place.offset < gap_->offset + lack_.gap && gap_->offset < buffer.place.offset + buffer.size)
      buffers.insert(id);
  }
  return buffers;
}

}  // namespace tensord::broker
