#pragma once

#include "broker/clients/arrivals.hpp"
#include "broker/clients/departures.hpp"
#include "broker/requests/change_outcomes.hpp"
#include "broker/requests/dispatcher.hpp"
#include "broker/restart/catalogues.hpp"
#include "broker/restart/recovery.hpp"

namespace tensord::broker {

// The daemon's decisions, with no I/O, clock or thread. Events and the time go in, records and answers come out.
// Besides its State it touches only the shared words of ledgers, control cells and links. Neither it nor any of its
// parts has a lock, so one thread must make all calls.
//
// The events that take a client throw Error where they refuse it, and have then added nothing. A request is never
// refused by an exception but by an answer.
//
// This class only wires the parts together, and frames each event: what has expired goes before it, and the calls that
// it has woken come after it.
class Broker {
 public:
  explicit Broker(Settings settings);

  // The first event after a restart.
  void recover(State state, const RecoveredResources& resources, Nanos now);
  // Changes the shared words that could not be changed back. Call it when the output's records can no longer be lost.
  void publish();
  // Whether a one-way request from a lifeline is new. It must then be handled before the output is taken.
  bool take_one_way(ClientId client, std::uint64_t number) { return once_only_.take_one_way(client, number); }
  // For a Fork that does not get as far as fork_client().
  void fork_handled(ClientId parent, std::uint64_t number) { arrivals_.fork_handled(parent, number); }

  // Given how many connections the server has already, with or without a client.
  void admit_connection(const Peer& peer, std::uint64_t of_user, std::uint64_t in_all, Nanos now);
  ClientId add_client(const Peer& peer, const std::string& secret, shared::Ledger ledger, Nanos now,
                      bool knows_sparse = false);
  ClientId fork_client(ClientId parent, const wire::Fork& fork, shared::Ledger ledger, Nanos now);
  // The child of an unfinished fork that this client is a part of, or 0. Call continue_fork() until there is none, and
  // hold back the events of both meanwhile: any of those does all the rest at once.
  [[nodiscard]] ClientId unfinished_fork_with(ClientId client) const { return inheritance_.unfinished_with(client); }
  void continue_fork(ClientId child, Nanos now);
  // A new connection for a client that exists.
  ClientId resume_client(const Peer& peer, const std::string& secret, Nanos now);
  void change_peer(ClientId client, const Peer& peer) { arrivals_.change_peer(client, peer); }
  // Its connection is gone, and so are its waits. Its holds stay.
  void disconnect(ClientId client) { context_.waits().drop_all(client); }
  // Its lifeline has closed. To keep the events short, call the first until it returns false.
  bool end_some_holds(ClientId client, Nanos now);
  void remove_client(ClientId client, Nanos now);

  void handle(ClientId client, wire::Request request, Nanos now);
  // It has released a hold through its ledger, or returned a loan that was taken over.
  void handle_release_signal(ClientId client, Nanos now);
  // With a range, they are about that alone.
  void segment_committed(SegmentId segment, Nanos now, RangeId range = 0);
  void segment_failed(SegmentId segment, const wire::Failure& failure, Nanos now, RangeId range = 0);
  // The server has made or inherited the link's memory, which stays mapped until the link is removed.
  void attach_link(LinkId link, std::byte* memory) { channels_.attach_link(link, memory); }
  // Has every end ask for its links again, as after a restart or a change of rights.
  void tell_all_ends() { channels_.tell_all_ends(); }
  // Call it when next_deadline() has come.
  void advance(Nanos now);
  // While it is not empty, whatever would take more of the daemon's memory is refused with this reason.
  void set_memory_shortage(std::string reason) { limits_.set_memory_shortage(std::move(reason)); }
  // The same pools under new rules. What is already held stays, also beyond a limit or a right.
  void reconfigure(const std::vector<PoolConfig>& pools, const UserLimits& limits, Nanos linger, Nanos now);

  // The disks' events. See Catalogues, ChangeOutcomes and Fetches.
  void set_disk_status(PoolId pool, DiskStatus status, Nanos now);
  void forget_disk(PoolId pool, Nanos now);
  void add_copies(PoolId pool, std::vector<CopySet> copies, Nanos now);
  void catalogue_read(PoolId pool, std::uint64_t visit, DiskStatus status, Nanos now);
  // A failure is `in_doubt` if the disk may have the change's rows all the same.
  void change_ended(ChangeId change, const std::optional<wire::Failure>& failure, Nanos now, bool in_doubt = false);
  void change_stalled(ChangeId change) { change_outcomes_.give_up_waiting(change); }
  void read_ended(std::uint64_t revision, const std::optional<wire::Failure>& failure, bool damaged, Nanos now);

  // From now until set_pools(), a listing of the pools waits.
  void await_pools() { context_.await_pools(); }
  // The same pools, and perhaps more behind them. It is no event and makes no record, so that the journal can have them
  // before any record names one. Follow it with advance().
  void set_pools(std::vector<PoolConfig> pools, std::vector<shared::ControlCell*> control_tables);
  [[nodiscard]] bool awaits_pools() const { return context_.settings().pools_awaited; }
  [[nodiscard]] const std::vector<PoolConfig>& pools() const { return context_.settings().pools; }

  // Hash tables do not shrink by themselves.
  void shrink_tables() { context_.shrink_tables(); }

  // It is an event, because it collects releases first.
  MetricsSnapshot metrics(const Peer& asker, Nanos now);

  // With nothing unset.
  [[nodiscard]] UserLimits limits_of(const Peer& peer) const { return limits_.limits_of(peer); }
  [[nodiscard]] Nanos next_deadline() const;
  [[nodiscard]] wire::Welcome welcome(ClientId client) const;
  [[nodiscard]] bool may_read(ClientId client, PoolId pool) const {
    return access_.may(context_.peer_of(client), Right::read, pool);
  }
  [[nodiscard]] bool may_write(ClientId client, PoolId pool) const { return access_.may_write(client, pool); }
  [[nodiscard]] shared::Ledger ledger_of(ClientId client) const { return context_.ledger(client); }
  [[nodiscard]] const State& state() const { return context_.state(); }
  // The caller empties it.
  Output& output() { return context_.output(); }

 private:
  void begin_event(Nanos now);
  void finish_event();
  template <class Step>
  void event(Nanos now, const Step& step);

  // The parts, by folder. Each is given only parts above it, except that Holds is given Loans.
  // core/ and policy/
  Context context_;
  Access access_{context_};
  Limits limits_{context_, access_};
  // pools/
  Segments segments_{context_};
  Placement placement_{context_, limits_, segments_};
  // links/
  LinkMemory link_memory_;
  MessageCounts message_counts_{context_.channels(), link_memory_};
  LoanTracer loan_tracer_{context_, link_memory_};
  // lifetime/
  Holds holds_{context_, loans_};
  Loans loans_{context_, link_memory_, message_counts_, loan_tracer_, holds_};
  Ownership ownership_{context_, access_, loan_tracer_, holds_, loans_};
  Borrowing borrowing_{context_, access_, limits_, loan_tracer_, holds_};
  // disk/
  Disks disks_{context_};
  Copies copies_{context_, disks_};
  Spiller spiller_{context_, holds_, disks_, copies_};
  Fetches fetches_{context_, holds_, disks_, copies_};
  // objects/
  Values values_{context_, access_, limits_, holds_};
  LimitEvictor limit_evictor_{context_, limits_, holds_, disks_, copies_};
  Names names_{context_, access_, holds_, disks_, copies_, fetches_, values_};
  NameEditor name_editor_{context_, access_, holds_, disks_, copies_, ownership_, values_, limit_evictor_};
  Batches batches_{context_, access_, disks_, fetches_, names_, name_editor_};
  Tickets tickets_{context_, access_, holds_, values_, limit_evictor_};
  Gradients gradients_{context_, access_, holds_, values_, limit_evictor_};
  // reclaim/
  Collector collector_{context_, segments_, holds_, loans_, gradients_};
  Reclaimer reclaimer_{context_, access_, segments_, holds_, loans_, collector_};
  Evictor evictor_{context_, segments_, limit_evictor_, spiller_, collector_};
  DescriptorRoom descriptor_room_{context_, limits_, segments_, evictor_};
  // channels/
  Leftovers leftovers_{context_.state(), link_memory_, loans_};
  Allowances allowances_{context_};
  Channels channels_{context_, access_,    limits_,     link_memory_,   message_counts_,
                     loans_,   leftovers_, allowances_, limit_evictor_, descriptor_room_};
  // reports/
  NameReport name_report_{context_, access_, disks_};
  Watches watches_{context_, access_, disks_};
  HolderReport holder_report_{context_, access_, loan_tracer_};
  PoolReport pool_report_{context_, access_, loan_tracer_, holds_, loans_, collector_};
  ChannelReport channel_report_{context_, access_, link_memory_, message_counts_};
  StatusReport status_report_{context_, access_, limits_, disks_, pool_report_, channel_report_};
  // allocation/
  BufferMaker buffer_maker_{context_, segments_, holds_};
  RoomMaker room_maker_{context_, limits_, segments_, placement_, leftovers_, collector_, reclaimer_, evictor_};
  Allocator allocator_{context_,       access_,       limits_,     segments_,     placement_,
                       holder_report_, buffer_maker_, room_maker_, limit_evictor_};
  FetchRoom fetch_room_{context_, fetches_, allocator_, buffer_maker_};
  Imports imports_{context_,   access_,        limits_,       segments_,      holds_,
                   reclaimer_, holder_report_, buffer_maker_, limit_evictor_, descriptor_room_};
  Pins pins_{context_, limits_, segments_, holds_};
  // clients/
  Inheritance inheritance_{context_, holds_};
  Arrivals arrivals_{context_, access_, limits_, inheritance_, borrowing_, descriptor_room_};
  Departures departures_{context_, access_, segments_, holds_, name_editor_, tickets_, channels_, watches_, pins_};
  // requests/
  OnceOnly once_only_{context_, buffer_maker_};
  Cancellation cancellation_{context_, holds_, name_editor_, channels_};
  ChangeOutcomes change_outcomes_{context_, holds_, disks_, copies_, spiller_, name_editor_, once_only_};
  Dispatcher dispatcher_{context_, once_only_, fetch_room_,
                         std::tie(holds_, ownership_, borrowing_, names_, name_editor_, batches_, tickets_, gradients_,
                                  channels_, reclaimer_, name_report_, holder_report_, pool_report_, channel_report_,
                                  status_report_, allocator_, imports_, pins_, cancellation_, watches_)};
  // restart/
  Recovery recovery_{context_, access_,    segments_,  link_memory_, holds_,   loans_,      names_,
                     tickets_, gradients_, leftovers_, channels_,    fetches_, inheritance_};
  Catalogues catalogues_{context_, access_, holds_, copies_};
};

}  // namespace tensord::broker
