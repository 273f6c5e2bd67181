#include "fuzz/stage.hpp"

#include "wire/codec.hpp"

namespace tensord::fuzz {
namespace {

constexpr broker::Uid kFirstUser = 1001;

broker::Settings two_pools() {
  const broker::Principals writers{.uids = {kFirstUser, kFirstUser + 1}};
  return {.pools = {{.name = "host", .capacity = 16 * kMiB, .writers = writers, .readers = {.everyone = true}},
                    {.name = "device",
                     .traits = {.divisible = false, .reusable_after_writer_death = false},
                     .capacity = 8 * kMiB,
                     .quota = 4 * kMiB,
                     .writers = writers,
                     .readers = {.everyone = true},
                     .prefixes = {"d/"},
                     .readers_may_block = true}},
          .descriptors = 256,
          .limits = {.names = 8, .tickets = 8, .holds = 64, .waits = 8}};
}

broker::Peer peer_of(std::size_t actor) { return {.uid = static_cast<broker::Uid>(kFirstUser + actor)}; }

}  // namespace

Stage::Stage() : Rig(two_pools()), bystander_(add_client({.uid = 0})) {
  broker.handle(bystander_, {.id = 1, .call = wire::Allocate{0, 100}}, now);
  kept_ = std::get<wire::Grant>(settle(1));
  for (std::size_t actor = 0; actor < kActors; ++actor) actors.at(actor) = add_client(peer_of(actor));
  settle();
}

wire::Result Stage::send(std::size_t actor, wire::Request request) {
  const broker::RequestId id = request.id;
  broker.handle(actors.at(actor), std::move(request), now);
  return settle(id);
}

void Stage::nudge(std::size_t actor) {
  broker.handle_release_signal(actors.at(actor), now);
  settle();
}

void Stage::pass(Nanos time) {
  broker.advance(now += time);
  settle();
}

void Stage::replace(std::size_t actor) {
  kill(actors.at(actor));
  settle();
  actors.at(actor) = add_client(peer_of(actor));
  settle();
}

void Stage::replace_by_child(std::size_t actor) {
  std::map<broker::HoldId, std::uint64_t> holds;
  for (const broker::Hold& hold : broker.state().clients.at(actors.at(actor)).holds) {
    if (hold.live()) holds[hold.id] = 1;
  }
  try {
    kill(std::exchange(actors.at(actor), fork(actors.at(actor), holds)));
  } catch (const Error& error) {
    INSIST(error.code() == Code::out_of_memory);
  }
  settle();
}

wire::Result Stage::settle(broker::RequestId awaited) {
  wire::Result result;
  do {
    broker.publish();
    broker::Output output = std::exchange(broker.output(), {});
    for (const broker::Answer& answer : output.answers) {
      const auto* opened = std::get_if<wire::LinkOpened>(&answer.result);
      if (opened != nullptr && opened->link != 0 && !links.contains(opened->link)) {
        const shared::LinkTerms terms = broker.state().channels.links.at(opened->link).terms;
        broker.attach_link(opened->link, (links[opened->link] = MappedFile::zeros(shared::Link::bytes(terms))).data());
      }
      if (answer.request == awaited) result = answer.result;
    }
    for (const broker::Record& record : output.records) act_on(record);
  } while (!broker.output().records.empty() || !broker.output().answers.empty());
  return result;
}

void Stage::act_on(const broker::Record& record) {
  journal::encode(record, records);
  if (const auto* added = std::get_if<broker::SegmentAdded>(&record)) {
    // An import is committed from the start.
    const auto segment = broker.state().segments.find(added->segment);
    if (segment != broker.state().segments.end() && !segment->second.committed) {
      broker.segment_committed(added->segment, now);
    }
  }
  if (const auto* removed = std::get_if<broker::LinkRemoved>(&record)) links.erase(removed->link);
}

void Stage::finish() {
  const broker::State& state = broker.state();
  broker::State rebuilt(state.pools.size());
  for (std::string_view rest = records.view(); !rest.empty();) rebuilt.apply(journal::decode_record(rest));
  INSIST(rebuilt == state);
  INSIST(state.buffers.at(kept_.buffer).holds.size() == 1 && state.buffers.at(kept_.buffer).daemon_refs == 0);
  INSIST(ledger(bystander_).read(kept_.hold).state == shared::HoldState::in_use);

  for (const broker::ClientId actor : actors) {
    kill(actor);
    settle();
  }
  actors.fill(bystander_);
  while (!state.names.empty()) INSIST(ask(0, wire::Remove{state.names.begin()->first}) == wire::Result(wire::Done()));
  INSIST(state.channels.ends.empty() && state.channels.links.empty() && state.channels.takeovers.empty());
  INSIST(state.buffers.size() == 1 || !state.tickets.empty());
}

}  // namespace tensord::fuzz
