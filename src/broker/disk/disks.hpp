#pragma once

#include "broker/core/context.hpp"
#include "broker/disk_status.hpp"

namespace tensord::broker {

// Whether the pools' disks can be used, and whether a request about a name must wait for one. No request waits for a
// disk that has stalled: it is refused if it needs that disk, and otherwise goes on.
class Disks {
 public:
  explicit Disks(Context& context) : context_(context), statuses_(shared::kMaxPools) {}

  void set_status(PoolId pool, DiskStatus status);
  [[nodiscard]] const DiskStatus& status(PoolId pool) const { return statuses_[pool]; }
  [[nodiscard]] bool works(PoolId pool) const {
    return status(pool).phase == DiskStatus::Phase::open && !status(pool).stalled;
  }

  // While a catalogue is being read, any name may turn out to exist.
  [[nodiscard]] std::optional<Wait> await_catalogues() const;
  // Comes before a change of the name. Like await_open(), it throws the disk's error if the call has waited in vain.
  std::optional<Wait> await_turn(Call& call, const std::string& name) {
    return any_ ? await_turn_with_disks(call, name) : std::nullopt;
  }
  std::optional<Wait> await_open(Call& call, PoolId pool);
  [[nodiscard]] bool is_changing(const std::string& name) const { return change_of(name) != 0; }

  // A catalogue that is read late must not bring back what was replaced meanwhile.
  void note_put(const std::string& name, Uid uid);
  // A clause for the error about a missing name, or nothing.
  [[nodiscard]] std::string doubt() const;
  // The start of an error about the disk.
  [[nodiscard]] std::string label(PoolId pool) const;

 private:
  std::optional<Wait> await_turn_with_disks(Call& call, const std::string& name);
  [[nodiscard]] ChangeId change_of(const std::string& name) const;
  [[nodiscard]] bool is_unread(PoolId pool) const;
  void require_not_stalled(PoolId pool) const;

  Context& context_;
  std::vector<DiskStatus> statuses_;  // By pool.
  bool any_ = false;
};

}  // namespace tensord::broker
