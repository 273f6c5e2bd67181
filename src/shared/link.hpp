#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// A link: the memory that one sender and one receiver of a channel share with each other and with the daemon. This
// header is its specification, for version 1 of the protocol, and tests/model/link.pml is its model.
//
// It has two lanes. In lane 0 the sender lends and the receiver borrows; lane 1 carries replies the other way. A lane
// is a ring of messages, numbered by position from 1, and a table of loans. A loan says which buffers a message keeps
// alive. The file is a LinkHeader, then lane 0's ring and loans, then lane 1's; it starts as zeros.
//
// If both ends have the feature "groups", the link has `streams`. Lane 1 is then larger, so that a request can be
// answered in parts, and a RequestWord for each of kMaxRequests slots follows it.
//
// Nobody trusts it. Whatever is read is copied once and then checked, each side keeps its own count of positions and
// loans, and the daemon believes a loan only if its lender has the buffer. Accesses are sequentially consistent unless
// they say otherwise.
namespace tensord::shared {

enum class Side : std::uint8_t { sender = 0, receiver = 1 };

constexpr Side other(Side side) { return side == Side::sender ? Side::receiver : Side::sender; }

// A lane's id is twice its link's, plus the side that lends in it.
using LaneId = std::uint64_t;

constexpr LaneId lane_id(std::uint64_t link, Side lender) { return link << 1 | static_cast<unsigned>(lender); }
constexpr std::uint64_t link_of(LaneId lane) { return lane >> 1; }
constexpr Side lender_of(LaneId lane) { return static_cast<Side>(lane & 1); }

inline constexpr std::uint32_t kMaxDepth = 4096;
inline constexpr std::uint32_t kMaxHeld = 4096;
// A sender has no more requests unanswered in a link. Lane 1 always has room for that many last replies, so those never
// wait.
inline constexpr std::uint32_t kMaxRequests = 256;
// What lane 1 has besides with `streams`, for the parts that come before a last reply: entries, and loans.
inline constexpr std::uint32_t kEntriesForParts = 768;
inline constexpr std::uint32_t kLoansForParts = 4096;
// The most parts of one answer that its caller has not read.
inline constexpr std::uint32_t kMaxUnreadParts = 256;
// Loans for messages that the borrower keeps. Before they run out it trades them for ordinary holds.
inline constexpr std::uint32_t kKeptLoans = 256;
inline constexpr std::uint32_t kMaxLoanParts = 24;
inline constexpr std::uint64_t kMaxPosition = std::uint64_t{1} << 55;

// What the two ends asked for. The daemon tells both, and it fixes the link's size.
struct LinkTerms {
  bool latest = false;
  std::uint32_t depth = 0;
  std::uint32_t max_held = 0;  // 0 for no limit.
  bool streams = false;

  bool operator==(const LinkTerms&) const = default;
};

// A message's words after its position. client/src/channel/envelope.hpp specifies them.
inline constexpr std::size_t kMessageWords = 63;

// The lender fills `words`, and then `position` with release ordering. Position p lies in entry p modulo the ring's
// size.
struct Entry {
  std::atomic<std::uint64_t> position;
  std::atomic<std::uint64_t> words[kMessageWords];
};

// A loan's word is its message's position shifted left by 8, flags, and a state. With another position it reads as
// `returned`.
//
//   lender:    returned -> out        before it publishes the message, with release ordering
//              out      -> returned   drops a `latest` message, unless kTaken is set
//   borrower:  sets kTaken            takes a `latest` message, which is its own only if this wins over the drop
//              out      -> relayed    it has let go, but has lent a buffer on, and that loan is not back
//              any      -> returned
//   daemon:    sets kTakenOver
//              relayed  -> returned   once it has taken over the loans further on
//              out      -> returned   drops a `latest` message as its lender would, once that has left
enum class LoanState : std::uint8_t { returned = 0, out = 1, relayed = 2 };

inline constexpr std::uint64_t kLoanStateMask = 3;
inline constexpr std::uint64_t kTaken = 4;
// The daemon keeps the buffers alive in the lender's place. Whoever then changes the loan's state writes a byte to
// their own lifeline.
inline constexpr std::uint64_t kTakenOver = 8;

struct LoanWord {
  std::uint64_t bits = 0;

  [[nodiscard]] std::uint64_t position() const { return bits >> 8; }
  [[nodiscard]] LoanState state() const { return static_cast<LoanState>(bits & kLoanStateMask); }
  [[nodiscard]] LoanState state_at(std::uint64_t at) const { return position() == at ? state() : LoanState::returned; }
  [[nodiscard]] bool taken_over() const { return (bits & kTakenOver) != 0; }
  // In a `latest` lane: neither taken nor dropped.
  [[nodiscard]] bool queued_at(std::uint64_t at) const {
    return state_at(at) == LoanState::out && (bits & kTaken) == 0;
  }
};

// A loan as it was at one moment.
struct LoanCopy {
  LoanWord word;
  std::size_t parts = 0;
  std::array<std::uint64_t, kMaxLoanParts> ids;

  [[nodiscard]] std::span<const std::uint64_t> buffers() const { return {ids.data(), parts}; }
};

class alignas(256) Loan {
 public:
  [[nodiscard]] LoanWord word() const { return {word_.load()}; }

  // The lender's steps.
  void name_buffer(std::size_t part, std::uint64_t buffer) { buffers_[part].store(buffer, std::memory_order_relaxed); }
  void lend(std::uint64_t position, std::size_t parts) {
    parts_.store(parts, std::memory_order_relaxed);
    word_.store(position << 8 | static_cast<std::uint64_t>(LoanState::out), std::memory_order_release);
  }
  // The word as it was, or nothing if the borrower was first.
  std::optional<LoanWord> drop(std::uint64_t position) { return change_queued(position, kLoanStateMask, 0); }

  // The borrower's steps. The last two return the word as it was.
  [[nodiscard]] bool take(std::uint64_t position) { return change_queued(position, 0, kTaken).has_value(); }
  LoanWord relay() { return {word_.fetch_xor(kLoanStateMask)}; }
  LoanWord give_back(std::uint64_t position) {
    // The daemon may have returned a relayed loan, and the lender may have used it again since.
    std::uint64_t bits = position << 8 | static_cast<std::uint64_t>(LoanState::out);
    for (int attempt = 0; attempt < kAttempts && LoanWord{bits}.state_at(position) != LoanState::returned; ++attempt) {
      if (word_.compare_exchange_strong(bits, bits & ~kLoanStateMask)) return {bits};
    }
    return {};
  }

  // The daemon's steps. What copy() found is whole if the word has the same position afterwards.
  [[nodiscard]] LoanCopy copy() const {
    LoanCopy copy;
    copy.word = word();
    if (copy.word.state() == LoanState::returned) return copy;
    const std::uint64_t parts = parts_.load();
    for (; copy.parts < parts && copy.parts < kMaxLoanParts; ++copy.parts) copy.ids[copy.parts] = buffers_[copy.parts];
    return copy;
  }
  LoanWord take_over() { return {word_.fetch_or(kTakenOver)}; }
  void end_relay(LoanWord seen) { word_.compare_exchange_strong(seen.bits, seen.bits & ~kLoanStateMask); }

 private:
  // Others make two honest changes at most, so a peer that keeps changing the word cannot stall anyone.
  static constexpr int kAttempts = 4;

  std::optional<LoanWord> change_queued(std::uint64_t position, std::uint64_t clear, std::uint64_t set) {
    const std::uint64_t queued = position << 8 | static_cast<std::uint64_t>(LoanState::out);
    std::uint64_t bits = queued;
    for (int attempt = 0; attempt < kAttempts && (bits & ~kTakenOver) == queued; ++attempt) {
      if (word_.compare_exchange_strong(bits, (bits & ~clear) | set)) return LoanWord{bits};
    }
    return std::nullopt;
  }

  std::atomic<std::uint64_t> word_;
  std::atomic<std::uint64_t> parts_;
  std::atomic<std::uint64_t> buffers_[kMaxLoanParts];
};

struct LaneHeader {
  // Written by the lender, without ordering, before the loan or the message that they count.
  alignas(128) std::atomic<std::uint64_t> loans_used;  // No loan from this one on has been used.
  std::atomic<std::uint64_t> offered;                  // The sender's count of messages.
  std::atomic<std::uint64_t> dropped;                  // The daemon's, once the lender has left.
  // Messages for the receiver's group that the sender has taken back from another member, and has found no room for.
  std::atomic<std::uint64_t> held_back;

  // Written by the borrower.
  // The last position that it has taken or skipped. In a lane that is not `latest`, this alone takes a message.
  alignas(128) std::atomic<std::uint64_t> passed;
  std::atomic<std::uint64_t> received;
  std::atomic<std::uint64_t> let_go;  // Rises with each loan that it relays or returns.
};

// What a caller says of the request in one slot: twice the number of parts that it has read, plus kCancelled. The
// sender zeroes it before it publishes the request, and raises lane 1's `let_go` after each other change.
using RequestWord = std::atomic<std::uint64_t>;

inline constexpr std::uint64_t kCancelled = 1;

// The word by which one side is woken. Before it sleeps, that side sets what it waits for and how to wake it, and then
// looks for work once more. The other side makes its change and then reads the word. If the sleeper waits for such a
// change, it clears the low byte, adds kWakeStep and wakes the sleeper. The daemon does the same for any change.
struct alignas(128) WakeWord {
  std::atomic<std::uint32_t> word;
};

inline constexpr std::uint32_t kForMessage = 1;
inline constexpr std::uint32_t kForRoom = 2;
inline constexpr std::uint32_t kByFutex = 4;   // On the wake word.
inline constexpr std::uint32_t kBySocket = 8;  // By a byte on the link's socket pair.
inline constexpr std::uint32_t kWakeStep = 256;

struct LinkHeader {
  WakeWord wake_words[2];  // By the side that sleeps.
  LaneHeader lanes[2];     // By the side that lends.
  // The daemon's note to its successors that it has handed the link to the receiver. Only a count of drops rests on it.
  std::atomic<std::uint32_t> receiver_has_it;
};

inline constexpr std::size_t kLinkHeaderBytes = 1024;

static_assert(sizeof(Entry) == 512 && sizeof(Loan) == 256 && sizeof(LinkHeader) <= kLinkHeaderBytes);
static_assert(offsetof(LinkHeader, lanes) == 256 && offsetof(LaneHeader, passed) == 128);
static_assert(offsetof(LinkHeader, receiver_has_it) == 768);

// A view of one lane of a mapped link.
struct Lane {
  LaneHeader* header = nullptr;
  std::span<Entry> ring;
  std::span<Loan> loans;
  std::uint32_t depth = 0;
  bool latest = false;
  std::uint32_t most_kept = 0;  // A borrower with this many messages trades their loans for holds.

  [[nodiscard]] Entry& entry(std::uint64_t position) const { return ring[position & (ring.size() - 1)]; }
  [[nodiscard]] bool published(std::uint64_t position) const { return entry(position).position.load() >= position; }
};

// A view of a mapped link.
class Link {
 public:
  Link() = default;
  Link(std::byte* memory, LinkTerms terms) : memory_(memory), terms_(terms) {}

  static constexpr std::uint64_t bytes(LinkTerms terms) {
    return kLinkHeaderBytes + lane_bytes(terms, Side::sender) + lane_bytes(terms, Side::receiver) +
           (terms.streams ? kMaxRequests * sizeof(RequestWord) : 0);
  }

  [[nodiscard]] WakeWord& wake_word(Side sleeper) const { return header().wake_words[static_cast<int>(sleeper)]; }
  [[nodiscard]] std::atomic<std::uint32_t>& receiver_has_it() const { return header().receiver_has_it; }
  [[nodiscard]] Lane lane(Side lender) const {
    const bool replies = lender == Side::receiver;
    auto* ring =
        reinterpret_cast<Entry*>(memory_ + kLinkHeaderBytes + (replies ? lane_bytes(terms_, Side::sender) : 0));
    return {&header().lanes[static_cast<int>(lender)],
            {ring, entries(terms_, lender)},
            {reinterpret_cast<Loan*>(ring + entries(terms_, lender)), loans(terms_, lender)},
            depth(terms_, lender),
            terms_.latest && !replies,
            most_kept(terms_, lender)};
  }
  // Empty without `streams`.
  [[nodiscard]] std::span<RequestWord> request_words() const {
    const std::size_t count = terms_.streams ? kMaxRequests : 0;
    return {reinterpret_cast<RequestWord*>(memory_ + bytes(terms_)) - count, count};
  }

 private:
  static constexpr std::uint32_t depth(LinkTerms terms, Side lender) {
    return lender == Side::sender ? terms.depth : kMaxRequests + (terms.streams ? kEntriesForParts : 0);
  }
  static constexpr std::uint32_t most_kept(LinkTerms terms, Side lender) {
    return kKeptLoans + (lender == Side::sender ? terms.max_held : kMaxRequests);
  }
  static constexpr std::size_t entries(LinkTerms terms, Side lender) { return std::bit_ceil(depth(terms, lender)); }
  static constexpr std::size_t loans(LinkTerms terms, Side lender) {
    const std::size_t queued =
        lender == Side::sender ? terms.depth : kMaxRequests + (terms.streams ? kLoansForParts : 0);
    return queued + most_kept(terms, lender);
  }
  static constexpr std::size_t lane_bytes(LinkTerms terms, Side lender) {
    return entries(terms, lender) * sizeof(Entry) + loans(terms, lender) * sizeof(Loan);
  }

  [[nodiscard]] LinkHeader& header() const { return *reinterpret_cast<LinkHeader*>(memory_); }

  std::byte* memory_ = nullptr;
  LinkTerms terms_;
};

// As in release 0.1.0.
static_assert(Link::bytes({.depth = 8}) == 400'384);

// If the sleeper waits for one of `changes`, marks it as woken and returns how the caller must wake it. Otherwise 0.
inline std::uint32_t mark_woken(WakeWord& sleeper, std::uint32_t changes) {
  const std::uint32_t seen = sleeper.word.load();
  if ((seen & changes) == 0) return 0;
  return sleeper.word.exchange((seen & ~(kWakeStep - 1)) + kWakeStep) & (kByFutex | kBySocket);
}

}  // namespace tensord::shared
