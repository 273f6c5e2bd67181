#pragma once

#include <boost/preprocessor/seq/for_each.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <boost/preprocessor/variadic/size.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>

#include "broker/state/records.hpp"
#include "journal/pool_identity.hpp"

// The number of each kind of record in the journal, and the order of each struct's fields: see journal.hpp. The
// compiler insists on a line for each kind and on each field. Numbers and places are never changed or used again, so a
// new field goes at the end of its list, and its default must suit a journal that was written without it.
namespace tensord::journal {

template <class Struct>
struct Fields;

template <class Record>
struct Kind;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TENSORD_VISIT_FIELD(r, unused, field) visitor(BOOST_PP_STRINGIZE(field), whole.field);
#define STRUCT(Type, ...)                                                                 \
  template <>                                                                             \
  struct Fields<Type> {                                                                   \
    static constexpr std::uint64_t kCount = BOOST_PP_VARIADIC_SIZE(__VA_ARGS__);          \
    static void visit(auto& whole, auto visitor) {                                        \
      [[maybe_unused]] auto& [__VA_ARGS__] = whole; /* Fails if one is not listed. */     \
      BOOST_PP_SEQ_FOR_EACH(TENSORD_VISIT_FIELD, , BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__)) \
    }                                                                                     \
  };
#define RECORD(number, Type, ...)                    \
  STRUCT(broker::Type, __VA_ARGS__)                  \
  template <>                                        \
  struct Kind<broker::Type> {                        \
    static constexpr std::uint64_t kNumber = number; \
    static constexpr const char* kName = #Type;      \
  };
// NOLINTEND(bugprone-macro-parentheses)

STRUCT(PoolIdentity, name, memory, device)
STRUCT(broker::Peer, uid, gids, pid, command)
STRUCT(broker::Part, buffer, writable)
STRUCT(broker::StoredValue, parts, content, owner)
STRUCT(broker::Name, value, revision, since, expiry, evictable, used, persistent)
STRUCT(broker::FormerName, name, revision, pools)
STRUCT(broker::Copy, pool, revision, owner, lengths, content, since, expiry, persistent, used)
STRUCT(broker::ChangeItem, name, entry, writes, erases)
STRUCT(broker::Change, kind, pool, items, client, request, answer, frozen)
STRUCT(broker::Ticket, value, expiry, claims, sponsor, ttl)
STRUCT(shared::LinkTerms, latest, depth, max_held, streams)
STRUCT(broker::End, client, channel, side, terms, since, ever_linked, group)
STRUCT(broker::Party, end, client, left)
STRUCT(broker::Link, sender, receiver, terms)
STRUCT(broker::Takeover, lane, loan, buffer)
STRUCT(wire::Content, bundle, tensors, index, index_in_buffer, annotations)
STRUCT(wire::Grant, hold, buffer, pool, segment, offset, length, size, cell, writable, frozen, zeroed)
STRUCT(wire::Grants, grants)
STRUCT(wire::Found, grants, content, revision)
STRUCT(wire::Published, revision)

RECORD(1, CountersRaised, last_id, last_revision)
RECORD(2, ClientAdded, client, peer, secret, lock_token, since, knows_sparse)
RECORD(3, PeerChanged, client, peer)
RECORD(4, NoticeTaken, client, number)
RECORD(5, ClientRemoved, client)
RECORD(6, SegmentAdded, segment, pool, size, sparse, maker)
RECORD(7, SegmentCommitted, segment)
RECORD(8, SegmentUsed, segment, up_to)
RECORD(9, SegmentTainted, segment)
RECORD(10, SegmentRetired, segment, pool)
RECORD(11, BufferAdded, buffer, segment, offset, size, length, charged_to, cell)
RECORD(12, LengthChanged, buffer, length)
RECORD(13, BufferFreed, buffer)
RECORD(14, HoldAdded, client, hold, part, since)
RECORD(15, HoldChanged, client, hold, writable)
RECORD(16, HoldDropped, client, hold)
RECORD(17, SlotUsed, client, hold)
RECORD(18, NameSet, name, entry)
RECORD(19, NameRemoved, name)
RECORD(20, MakerElected, name, client)
RECORD(21, MakerRemoved, name)
RECORD(22, TicketAdded, ticket, entry)
RECORD(23, TicketClaimed, ticket)
RECORD(24, TicketExpirySet, ticket, expiry)
RECORD(25, TicketsRenewed, sponsor, at)
RECORD(26, TicketRemoved, ticket)
RECORD(27, GradientSet, key, value)
RECORD(28, GradientRemoved, key)
RECORD(29, AnswerKept, client, request, result)
RECORD(30, AnswerForgotten, client, request)
RECORD(31, NameUsed, name, when)
RECORD(32, FormerNameSet, buffer, entry)
RECORD(50, EndAdded, end, entry)
RECORD(51, EndRemoved, end)
RECORD(52, LinkAdded, link, entry)
RECORD(53, LinkLeft, link, side)
RECORD(54, LinkRemoved, link)
RECORD(55, LoanPinned, pin, position)
RECORD(56, LoanUnpinned, pin)
RECORD(57, BufferRecharged, buffer, charged_to)
RECORD(70, ImportWatched, client, segment)
RECORD(71, ImportForgotten, client, segment)
RECORD(80, ForkBegun, child, parent)
RECORD(81, ForkFinished, child)
RECORD(82, RangeAdded, range, segment, offset, size)
RECORD(83, RangeCommitted, range, segment)
RECORD(84, RangeRetired, range, segment, offset, size, punch)
RECORD(85, SegmentLocked, segment, client, exactly)
RECORD(86, SegmentUnlocked, segment, client)
RECORD(90, CopySet, name, entry)
RECORD(91, CopyUsed, name, when)
RECORD(92, CopyRemoved, name)
RECORD(93, DiskVisited, pool, visit)
RECORD(94, ChangeBegun, change, entry)
RECORD(95, ChangeEnded, change)
RECORD(96, FetchExtended, revision, buffer)
RECORD(97, FetchEnded, revision)
RECORD(98, PutNoted, pool, name, uid)

#undef RECORD
#undef STRUCT
#undef TENSORD_VISIT_FIELD

}  // namespace tensord::journal
