// Ledgers, control cells and links, as the broker reads them. Clients that are joined by channels make requests and
// take honest steps in shared memory, and in between they write anything there.

#include "fuzz/stage.hpp"

namespace tensord::fuzz {
namespace {

using shared::Side;

class Play {
 public:
  explicit Play(std::string_view bytes) : input_(bytes) {
    // A chain, so that loans can be lent on.
    for (std::size_t sender = 0; sender + 1 < Stage::kActors; ++sender) {
      const std::string channel = cat("channel ", sender);
      const auto end = std::get<wire::Joined>(stage_.ask(sender, wire::Join{.channel = channel, .streams = true})).end;
      const wire::Join member{.channel = channel, .receiver = true, .depth = 2, .streams = true, .group = "g"};
      stage_.ask(sender + 1,
                 sender == 0 ? member : wire::Join{.channel = channel, .receiver = true, .latest = true, .depth = 2});
      stage_.ask(sender, wire::OpenLink{end, state().channels.links.rbegin()->first});
      stage_.ask(sender, wire::Allocate{static_cast<broker::PoolId>(sender), 1000});
    }
    INSIST(stage_.links.size() == 2);
  }

  void run() {
    while (!input_.empty()) {
      actor_ = input_.below(Stage::kActors);
      switch (input_.below(4)) {
        case 0: request(); break;
        case 1: touch_ledger(); break;
        case 2: touch_link(); break;
        default: touch_cell();
      }
    }
    stage_.finish();
  }

 private:
  [[nodiscard]] const broker::State& state() const { return stage_.broker.state(); }
  [[nodiscard]] broker::ClientId client() const { return stage_.actors.at(actor_); }

  template <class Map>
  typename Map::key_type some_key(const Map& map) {
    return map.empty() ? typename Map::key_type() : std::next(map.begin(), input_.below(map.size()))->first;
  }
  broker::Hold some_hold() {
    const std::vector<broker::Hold>& holds = state().clients.at(client()).holds;
    return holds.empty() ? broker::Hold() : holds[input_.below(holds.size())];
  }
  broker::BufferId some_buffer() { return some_key(state().buffers); }
  shared::LaneId some_lane() {
    const broker::LinkId link = some_key(stage_.links);
    return shared::lane_id(link, input_.flag() ? Side::receiver : Side::sender);
  }

  void request() {
    const auto ask = [&](wire::Call call) { stage_.ask(actor_, std::move(call)); };
    switch (input_.below(17)) {
      case 0: return stage_.nudge(actor_);
      case 1: return ask(wire::Release{{some_hold().id}});
      case 2: return ask(wire::Borrow{some_lane(), {some_buffer()}});
      case 3: return ask(wire::Inspect{some_lane(), some_buffer()});
      case 4: return ask(wire::Allocate{input_.below(2), std::uint64_t{1} << input_.below(24), 0, input_.below(3)});
      case 5: return ask(wire::Put{"name", {{some_hold().id}, {.tensors = 1}}, input_.flag()});
      case 6: return ask(wire::Get{.name = "name", .writable = input_.flag()});
      case 7: return ask(wire::CountHolders{some_hold().id});
      case 8: return ask(wire::Reclaim{some_hold().id, input_.below(2) * kSecond});
      case 9: return ask(wire::Freeze{{some_hold().id}});
      case 10: return ask(wire::Leave{some_key(state().channels.ends)});
      case 11: return ask(wire::ListChannels{});
      case 12: return ask(input_.flag() ? wire::Call(wire::ListPools{}) : wire::ListClients{});
      case 13: return ask(input_.flag() ? wire::Call(wire::Trim{}) : wire::ListLinks{some_key(state().channels.ends)});
      case 14: return stage_.pass(20 * kSecond);
      case 15: return stage_.replace_by_child(actor_);
      default: return stage_.replace(actor_);
    }
  }

  // Any aligned word of these bytes.
  void scribble(void* memory, std::size_t bytes) {
    const std::size_t index = input_.number<std::uint16_t>() % (bytes / 8);
    const std::uint64_t word = input_.word();
    std::memcpy(static_cast<char*>(memory) + 8 * index, &word, sizeof word);
  }

  void touch_ledger() {
    const shared::Ledger ledger = stage_.ledger(client());
    const broker::HoldId hold = some_hold().id;
    switch (input_.below(8)) {
      case 0: ledger.set_flags(hold, shared::kLent); break;
      case 1: std::ignore = ledger.release(hold); break;
      case 2: std::ignore = ledger.try_cache(hold) || ledger.try_reuse(hold, input_.word()); break;
      case 3: ledger.entry(hold).word ^= input_.word(); break;
      case 4: return scribble(&ledger.entry(hold), sizeof(shared::LedgerEntry));
      case 5: return scribble(&ledger.header().ring_put, 8);
      case 6: return scribble(&ledger.header().ring, 32);
      default: return scribble(&ledger.header(), sizeof(shared::LedgerHeader));
    }
  }

  void touch_link() {
    if (stage_.links.empty()) return;
    const shared::LaneId id = some_lane();
    const MappedFile& memory = stage_.links.at(shared::link_of(id));
    const shared::LinkTerms terms = state().channels.links.at(shared::link_of(id)).terms;
    const shared::Lane lane = shared::Link(memory.data(), terms).lane(shared::lender_of(id));
    const std::uint32_t index = input_.below(4);
    shared::Loan& loan = lane.loans[index];
    switch (input_.below(8)) {
      case 0:
        loan.name_buffer(0, some_buffer());
        lane.header->loans_used = std::max<std::uint64_t>(lane.header->loans_used, index + 1);
        loan.lend(++position_, 1);
        lane.entry(position_).position = position_;
        break;
      case 1: std::ignore = loan.take(lane.header->passed = loan.word().position()); break;
      case 2: loan.relay(); break;
      case 3: loan.give_back(loan.word().position()); break;
      case 4: return scribble(&loan, sizeof loan);
      case 5: return scribble(lane.header, sizeof *lane.header);
      case 6: return scribble(&lane.entry(input_.number()), 8);
      default: return scribble(memory.data(), memory.size());
    }
  }

  void touch_cell() {
    const broker::Hold hold = some_hold();
    if (hold.live()) scribble(&stage_.cell_of(state().buffers.at(hold.part.buffer)), sizeof(shared::ControlCell));
  }

  Input input_;
  Stage stage_;
  std::size_t actor_ = 0;
  std::uint64_t position_ = 0;
};

}  // namespace

void try_input(std::string_view bytes) { Play(bytes).run(); }

std::vector<std::string> seeds() {
  // Actor 0 marks its hold as lent, and then lends a buffer on the first link. Actor 1 lends it on and relays.
  std::vector<std::string> seeds;
  for (char buffer = 0; buffer < 3; ++buffer) {
    const std::string lent{0, 1, 0, 0, 0, 2, 0, 0, 0, 0, buffer};
    seeds.push_back(lent + std::string{1, 0, 2, 0, 0, buffer});
    seeds.push_back(lent + std::string{1, 2, 1, 0, 0, 0, buffer, 1, 2, 0, 0, 0, 2, 0, 0, 16});
  }
  return seeds;
}

}  // namespace tensord::fuzz
