#pragma once

#include <deque>
#include <random>

#include "broker/rig.hpp"
#include "broker/state/snapshot.hpp"

namespace tensord::test {

// A broker with one sparse pool and its disk, and a make-believe server around it. That keeps track of which pages are
// committed and what each buffer and file holds, and throws when the broker asks for something that would garble them.
// The server's slow work is done only when the test says so, and may fail.
class Machine {
 public:
  Machine(broker::Settings settings, broker::DiskStatus disk);

  broker::ClientId connect(broker::Uid uid, bool knows_sparse);
  void kill(broker::ClientId client);
  // It is sent again after a restart, until it has its answer.
  broker::RequestId send(broker::ClientId client, wire::Call call);
  std::vector<broker::Answer> take_answers() { return std::exchange(answers_, {}); }
  void pass(Nanos duration);

  // Each returns whether there was any.
  bool finish_memory(bool fails);
  bool finish_change(bool fails);
  bool finish_read(bool fails);

  // The daemon dies, perhaps after the disk has done the change that was under way. The next starts from a snapshot
  // that was taken in steps, and the records since.
  void restart(bool change_is_done);
  // Only the disk is left, perhaps without the spills since it was last synced. All clients are gone.
  void cut_power(bool change_is_done, bool loses_spills);

  // A number stands for a buffer's bytes.
  void write(const wire::Grant& grant, std::uint64_t bytes) { contents_[grant.buffer] = bytes; }
  [[nodiscard]] std::uint64_t read(const wire::Grant& grant) const { return contents_.at(grant.buffer); }
  // From now on, until the client ends, its pages must stay the same.
  void lock(broker::ClientId client, const broker::Range& range) { locks_.emplace(client, range); }

  [[nodiscard]] const broker::State& state() const { return rig_->broker.state(); }
  [[nodiscard]] Nanos now() const { return rig_->now; }
  // Once all work is done.
  void check_disk() const;

  std::set<std::size_t> records_seen;

 private:
  struct File {
    broker::CopySet copy;
    std::vector<std::uint64_t> contents;
    bool synced = false;
  };

  void start(broker::State state);
  void carry_out();
  void act_on(const broker::Record& record);
  void check_buffer(const broker::BufferAdded& added) const;
  void apply(const broker::Change& change);
  void step_snapshot();

  broker::Settings settings_;
  broker::DiskStatus disk_;
  std::unique_ptr<Rig> rig_;
  std::map<broker::ClientId, MappedFile> ledgers_;
  std::map<std::pair<broker::ClientId, broker::RequestId>, wire::Call> unanswered_;
  broker::RequestId last_request_ = 0;
  std::vector<broker::Answer> answers_;

  broker::FreeRanges committed_;
  std::multimap<broker::ClientId, broker::Range> locks_;
  std::map<broker::BufferId, std::uint64_t> contents_;
  std::map<std::uint64_t, File> files_;  // By revision.
  std::deque<broker::Record> memory_work_;
  std::deque<broker::ChangeId> changes_;
  std::set<broker::ChangeId> failed_drops_;
  std::deque<std::uint64_t> reads_;

  // What the journal has, and the compaction that is under way.
  broker::State journalled_{1};
  std::shared_ptr<broker::Snapshot> snapshot_;
  broker::State compacted_{1};
  std::vector<broker::Record> since_snapshot_;
};

}  // namespace tensord::test
