// What clients write to their sockets, through the framing and the codec into the broker. An input is a run of steps:
// a byte for who acts and how, and then a byte for a length and that many bytes.

#include "fuzz/stage.hpp"
#include "wire/frames.hpp"
#include "wire/limits.hpp"

namespace tensord::fuzz {
namespace {

// kFrame gets its header for free, so that a mutation seldom ends the stream.
enum Deed : std::uint8_t { kFrame, kBytes, kEnd, kFork, kWait, kDeeds };

// Returns false where the server would close the connection.
bool feed(Stage& stage, std::size_t actor, wire::FrameDecoder& decoder, std::string_view bytes) {
  while (!bytes.empty()) {
    const std::span<char> space = decoder.space();
    const std::size_t count = bytes.copy(space.data(), space.size());
    decoder.filled(count);
    bytes.remove_prefix(count);
    for (;;) {
      std::optional<std::string_view> frame;
      try {
        frame = decoder.next();
      } catch (const Error&) {
        return false;
      }
      if (!frame) break;
      wire::Request request;
      if (!wire::decode(*frame, request) || request.id == 0) return false;
      const wire::Reply reply{.result = stage.send(actor, std::move(request))};
      wire::Reply received;
      INSIST(wire::decode(wire::encode(reply), received) && received == reply);
    }
  }
  return true;
}

}  // namespace

void try_input(std::string_view bytes) {
  Stage stage;
  std::map<std::size_t, wire::FrameDecoder> streams;
  for (Input input(bytes); !input.empty();) {
    const std::uint32_t step = input.below(kDeeds * Stage::kActors);
    const std::size_t actor = step % Stage::kActors;
    const std::size_t deed = step / Stage::kActors;
    const std::string_view text = input.bytes(input.number());
    if (deed == kEnd) stage.replace(actor);
    if (deed == kFork) stage.replace_by_child(actor);
    if (deed == kWait) stage.pass(20 * kSecond);
    if (deed > kBytes) continue;
    const std::string header = deed == kFrame ? bytes_of<std::uint32_t>(text.size()) : "";
    wire::FrameDecoder& stream = streams.try_emplace(actor, wire::kMaxRequestBytes).first->second;
    if (!feed(stage, actor, stream, header + std::string(text))) streams.erase(actor);
  }
  stage.finish();
}

std::vector<std::string> seeds() {
  using namespace wire;
  constexpr std::uint64_t kHold = shared::next_generation(0);
  const Value value{{kHold}, {.tensors = 1, .index = "index"}};
  const std::string ticket(32, 't');
  // Actor 0 gets this id next, after one buffer.
  constexpr std::uint64_t kEnd = 8;
  const std::vector<std::vector<std::pair<char, Call>>> stories{
      {{0, Put{.name = "a", .value = value, .ttl = kSecond, .evictable = true}}, {2, Get{"a"}}, {0, Remove{"a"}}},
      {{0, PutMany{{{"a", value}, {"b", value}}}},
       {2, GetMany{{"a", "z"}}},
       {2, ContainsMany{{"b"}}},
       {0, RemoveMany{{"a", "b"}}}},
      {{1, Get{.name = "d/b", .timeout = kNever, .elect = true}}, {1, Resign{"d/b"}}, {0, Cancel{1}}},
      {{0, Share{ticket, value, kSecond, 2}}, {1, Claim{ticket}}, {0, CountHolders{kHold}}, {0, Reclaim{kHold, 9}}},
      {{0, Allocate{1, 2 * kMiB, kSecond, 1}}, {0, SetGradient{kHold + 1, 0, value}}, {0, GetGradient{kHold + 1}}},
      {{0, Pin{kHold}}, {0, Put{.name = "a", .value = value, .persist = true}}, {0, wire::Persist{"a", 1}}},
      {{0, Put{.name = "a", .value = value, .exactly = true}},
       {0, Put{.name = "a", .value = value, .replace_up_to = 1, .exactly = true, .keep_retention = true}}},
      {{2, Watch{1, 0, "a"}},
       {2, Watch{1, 1, "", kSecond}},
       {0, Put{"a", value}},
       {2, Watch{1, 2}},
       {0, Remove{"a"}},
       {2, Unwatch{1}}},
      {{0, Open{kHold}}, {0, Freeze{{kHold}}}, {0, Release{{kHold}}}, {0, Trim{"host"}}},
      {{0, Put{"a", value}}, {2, ListNames{"a"}}, {2, ListClients{"a"}}, {1, ListPools{}}, {1, GetStatus{}}},
      {{0, Put{"a", value}},
       {0, ListNames{.held_by = 1}},
       {0, Remove{"a"}},
       {0, ListHolds{1}},
       {2, ListHolds{1, 2, 3}}},
      {{0, Import{1, 4096, true}}, {0, AwaitReturns{{1}, kSecond}}},
      {{0, Join{"c"}},
       {1, Join{.channel = "c", .receiver = true, .depth = 2}},
       {0, ListLinks{kEnd}},
       {0, OpenLink{kEnd, kEnd + 2}},
       {1, Inspect{2 * (kEnd + 2), kEnd - 1}},
       {1, Borrow{2 * (kEnd + 2), {kEnd - 1}}},
       {2, ListChannels{}},
       {0, Leave{kEnd}}},
      {{0, Join{"c"}},
       {1, Join{.channel = "c", .receiver = true, .depth = 2, .streams = true, .group = "g"}},
       {2, Join{.channel = "c", .receiver = true, .depth = 2, .streams = true, .group = "g"}},
       {0, Join{.channel = "c", .streams = true}},
       {1, Leave{kEnd + 1}},
       {0, ListLinks{kEnd}}}};

  std::vector<std::string> seeds;
  for (const auto& story : stories) {
    std::string& seed = seeds.emplace_back();
    std::uint64_t id = 0;
    const auto add = [&](char actor, const Call& call) {
      const std::string request = encode(Request{.id = ++id, .call = call});
      seed += std::string{actor, static_cast<char>(request.size())} + request;
    };
    add(0, Allocate{0, 1000});
    for (const auto& [actor, call] : story) add(actor, call);
  }
  return seeds;
}

}  // namespace tensord::fuzz
