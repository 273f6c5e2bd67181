#include "broker/machine.hpp"

#include "journal/encoding.hpp"
#include "support/trials.hpp"
#include "wire/request_traits.hpp"

namespace tensord::test {
namespace {

wire::Failure refusal_of_system(Code code) { return {static_cast<std::uint32_t>(code), "the system refuses"}; }

void apply_encoded(const broker::Record& record, broker::State& state) {
  journal::Bytes encoded;
  journal::encode(record, encoded);
  std::string_view bytes = encoded.view();
  state.apply(journal::decode_record(bytes));
}

}  // namespace

Machine::Machine(broker::Settings settings, broker::DiskStatus disk)
    : settings_(std::move(settings)), disk_(std::move(disk)) {
  cut_power(false, false);
}

void Machine::start(broker::State state) {
  const Nanos now = rig_ ? rig_->now : kSecond;
  snapshot_.reset();
  memory_work_.clear();
  changes_.clear();
  failed_drops_.clear();
  reads_.clear();
  rig_ = std::make_unique<Rig>(settings_);
  rig_->now = now;
  broker::RecoveredResources resources;
  for (const auto& [id, ledger] : ledgers_) resources.ledgers[id] = shared::Ledger(ledger.data());
  for (const auto& [id, change] : state.disks.changes) changes_.push_back(id);
  journalled_ = state;
  rig_->broker.recover(std::move(state), resources, now);
  carry_out();
}

void Machine::restart(bool change_is_done) {
  if (change_is_done && !changes_.empty()) apply(state().disks.changes.at(changes_.front()));
  start(journalled_);
  rig_->broker.set_disk_status(0, disk_, now());
  for (const auto& [key, call] : std::map(unanswered_)) {
    rig_->broker.handle(key.first, {.id = key.second, .call = call}, now());
    carry_out();
  }
  carry_out();
}

void Machine::cut_power(bool change_is_done, bool loses_spills) {
  if (change_is_done && !changes_.empty()) apply(state().disks.changes.at(changes_.front()));
  std::erase_if(files_, [&](const auto& file) { return loses_spills && !file.second.synced; });
  broker::State fresh(1);
  // The marks see to the revisions. The ids are kept apart only for this class's tables.
  if (rig_) fresh.apply(broker::CountersRaised{state().last_id, state().last_revision});
  ledgers_.clear();
  unanswered_.clear();
  locks_.clear();
  committed_ = {};
  start(std::move(fresh));
  std::vector<broker::CopySet> found;
  for (const auto& [revision, file] : files_) found.push_back(file.copy);
  rig_->broker.add_copies(0, found, now());
  rig_->broker.catalogue_read(0, 1, disk_, now());
  carry_out();
}

broker::ClientId Machine::connect(broker::Uid uid, bool knows_sparse) {
  MappedFile ledger = MappedFile::zeros(shared::kLedgerBytes);
  const broker::ClientId id = rig_->broker.add_client({.uid = uid}, cat("sixteen bytes or more ", ++last_request_),
                                                      shared::Ledger(ledger.data()), now(), knows_sparse);
  ledgers_[id] = std::move(ledger);
  carry_out();
  return id;
}

void Machine::kill(broker::ClientId client) {
  locks_.erase(client);
  std::erase_if(unanswered_, [&](const auto& entry) { return entry.first.first == client; });
  rig_->broker.remove_client(client, now());
  ledgers_.erase(client);
  carry_out();
}

broker::RequestId Machine::send(broker::ClientId client, wire::Call call) {
  const broker::RequestId id = ++last_request_;
  if (has_reply(call)) unanswered_[{client, id}] = call;
  wire::Request request{.id = id, .call = std::move(call)};
  for (const auto& [answered, result] : state().clients.at(client).answers) request.received.push_back(answered);
  rig_->broker.handle(client, std::move(request), ++rig_->now);
  carry_out();
  return id;
}

void Machine::pass(Nanos duration) {
  rig_->now += duration;
  if (rig_->broker.next_deadline() <= now()) rig_->broker.advance(now());
  carry_out();
}

bool Machine::finish_memory(bool fails) {
  if (memory_work_.empty()) return false;
  const broker::Record work = memory_work_.front();
  memory_work_.pop_front();
  const auto* whole = std::get_if<broker::SegmentAdded>(&work);
  const broker::RangeAdded range = whole == nullptr
                                       ? std::get<broker::RangeAdded>(work)
                                       : broker::RangeAdded{0, whole->segment, 0, whole->sparse ? 0 : whole->size};
  if (fails) {
    rig_->broker.segment_failed(range.segment, refusal_of_system(Code::out_of_memory), now(), range.range);
  } else {
    if (range.size != 0) committed_.remove({{range.segment, range.offset}, range.size});
    committed_.add({range.segment, range.offset}, range.size);
    rig_->broker.segment_committed(range.segment, now(), range.range);
  }
  carry_out();
  return true;
}

bool Machine::finish_change(bool fails) {
  if (changes_.empty() && !fails) changes_.assign(failed_drops_.begin(), failed_drops_.end());
  if (changes_.empty()) return false;
  const broker::ChangeId id = changes_.front();
  changes_.pop_front();
  failed_drops_.erase(id);
  const broker::Change& change = state().disks.changes.at(id);
  // Doing one again cannot fail, since there is nothing to write.
  const auto is_done = [&](const broker::ChangeItem& item) {
    return item.writes ? files_.contains(item.entry->revision) : item.erases != 0 && !files_.contains(item.erases);
  };
  fails = fails && std::ranges::none_of(change.items, is_done);
  if (!fails) apply(change);
  if (fails && change.kind == broker::Change::Kind::drop) failed_drops_.insert(id);
  rig_->broker.change_ended(
      id, fails ? std::optional(refusal_of_system(id % 2 == 0 ? Code::system : Code::out_of_memory)) : std::nullopt,
      now());
  carry_out();
  return true;
}

void Machine::apply(const broker::Change& change) {
  for (const broker::ChangeItem& item : change.items) {
    files_.erase(item.erases);
    if (!item.writes) continue;
    const broker::Name& name = *item.entry;
    File& file = files_[name.revision] = {{item.name,
                                           {0, name.revision, name.value.owner, lengths_of(state(), name.value),
                                            name.value.content, name.since, name.expiry, name.persistent}}};
    for (const broker::Part& part : name.value.parts) file.contents.push_back(contents_.at(part.buffer));
  }
  for (auto& [revision, file] : files_) file.synced |= change.kind != broker::Change::Kind::spill;
}

bool Machine::finish_read(bool fails) {
  if (reads_.empty()) return false;
  const std::uint64_t revision = reads_.front();
  reads_.pop_front();
  const auto file = files_.find(revision);
  const std::vector<broker::BufferId>& buffers = state().disks.fetches.at(revision);
  for (std::size_t part = 0; part < buffers.size() && !fails && file != files_.end(); ++part) {
    REQUIRE(state().buffers.at(buffers[part]).length == file->second.copy.entry.lengths.at(part));
    REQUIRE(state().buffers.at(buffers[part]).charged_to == file->second.copy.entry.owner);
    contents_[buffers[part]] = file->second.contents.at(part);
  }
  const bool damaged = file == files_.end();
  rig_->broker.read_ended(revision, fails || damaged ? std::optional(refusal_of_system(Code::system)) : std::nullopt,
                          damaged, now());
  carry_out();
  return true;
}

void Machine::carry_out() {
  rig_->broker.publish();
  broker::Output output = std::exchange(rig_->broker.output(), {});
  for (const broker::Record& record : output.records) {
    apply_encoded(record, journalled_);
    if (snapshot_) since_snapshot_.push_back(record);
    records_seen.insert(record.index());
    act_on(record);
  }
  for (const auto& [pool, revision] : output.reads) reads_.push_back(revision);
  if (!output.disks_to_retry.empty()) std::ranges::copy(std::exchange(failed_drops_, {}), std::back_inserter(changes_));
  for (broker::Answer& answer : output.answers) {
    REQUIRE(unanswered_.erase({answer.client, answer.request}) == 1);
    for (const wire::Grant& grant : grants_in(answer.result)) {
      if (!state().clients.at(answer.client).knows_sparse) lock(answer.client, {{grant.segment, 0}, kMaxBytes});
    }
    answers_.push_back(std::move(answer));
  }
  const broker::PoolUsage& usage = state().pools[0];
  REQUIRE(committed_.bytes() <= usage.reserved && usage.reserved <= settings_.pools[0].capacity);
  for (const auto& [uid, bytes] : usage.charged) REQUIRE(bytes <= settings_.pools[0].quota.value_or(bytes));
  step_snapshot();
}

void Machine::act_on(const broker::Record& record) {
  if (std::holds_alternative<broker::SegmentAdded>(record) || std::holds_alternative<broker::RangeAdded>(record)) {
    memory_work_.push_back(record);
  } else if (const auto* hole = std::get_if<broker::RangeRetired>(&record)) {
    const broker::Range range{{hole->segment, hole->offset}, hole->size};
    REQUIRE(range.whole_pages() == range);
    for (const auto& [client, locked] : locks_) REQUIRE(!hole->punch || !locked.overlaps(range));
    for (const auto& [id, buffer] : journalled_.buffers) REQUIRE(!range.overlaps({buffer.place, buffer.size}));
    committed_.remove(range);
  } else if (const auto* retired = std::get_if<broker::SegmentRetired>(&record)) {
    committed_.forget_segment(retired->segment);
  } else if (const auto* added = std::get_if<broker::BufferAdded>(&record)) {
    check_buffer(*added);
  } else if (const auto* begun = std::get_if<broker::ChangeBegun>(&record)) {
    changes_.push_back(begun->change);
  }
}

void Machine::check_buffer(const broker::BufferAdded& added) const {
  const broker::Range range{{added.segment, added.offset}, added.size};
  const std::optional<broker::Range> run = committed_.around(range.place);
  REQUIRE(run && range.end() <= run->end() && added.offset % kAlignment == 0);
  for (const auto& [client, locked] : locks_)
    REQUIRE(!locked.overlaps(range) || (locked.place <= range.place && range.end() <= locked.end()));
}

void Machine::step_snapshot() {
  if (!snapshot_) {
    snapshot_ = broker::Snapshot::begin(state());
    compacted_ = broker::State(1);
    since_snapshot_.clear();
  }
  if (!snapshot_->emit_some([&](const broker::Record& record) { apply_encoded(record, compacted_); })) return;
  for (const broker::Record& record : since_snapshot_) compacted_.apply(record);
  REQUIRE(compacted_ == state() && journalled_ == state());
  journalled_ = compacted_;
  snapshot_.reset();
}

void Machine::check_disk() const {
  REQUIRE(state().disks.changes.empty() && state().disks.fetches.empty() && unanswered_.empty());
  REQUIRE(files_.size() == state().disks.copies.size() && state().pools[0].disk.bytes <= disk_.capacity);
  for (const auto& [name, copy] : state().disks.copies) {
    const broker::CopySet& stored = files_.at(copy.revision).copy;
    REQUIRE(stored.name == name && stored.entry.persistent == copy.persistent);
  }
}

}  // namespace tensord::test
