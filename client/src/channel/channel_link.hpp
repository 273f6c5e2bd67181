#pragma once

#include "base/kept_fd.hpp"
#include "base/mapped_file.hpp"
#include "channel/borrower.hpp"
#include "channel/lender.hpp"
#include "channel/unanswered.hpp"
#include "shared/futex.hpp"
#include "shared/member_load.hpp"

namespace tensord::detail {

inline MappedFile map_load(const Fd& file) {
  return {file.get(), 0, sizeof(shared::MemberLoad), MappedFile::Access::write};
}

// One end's side of a link. The session keeps it after the end has let go, until no loan is left.
class ChannelLink : public std::enable_shared_from_this<ChannelLink> {
 public:
  // `load` is empty unless this is a sender's link to a member of a group.
  ChannelLink(Session& session, const wire::LinkRecord& record, shared::Side side, MappedFile memory, Fd socket,
              MappedFile load)
      : session_(session),
        id_(record.link),
        side_(side),
        memory_(std::move(memory)),
        view_(memory_.data(), terms_of(record)),
        streams_(record.streams),
        group_(record.group),
        load_(std::move(load)),
        // There may be more closed links than the process has descriptors.
        socket_(record.closed ? KeptFd() : KeptFd(std::move(socket))),
        closed_(record.closed),
        lender(*this, view_.lane(side), side == shared::Side::sender ? record.max_held : 0),
        borrower(*this, view_.lane(other(side)), shared::lane_id(id_, other(side))) {}

  static shared::LinkTerms terms_of(const wire::LinkRecord& record) {
    return {record.latest, record.depth, record.max_held, record.streams};
  }

  [[nodiscard]] Session& session() const { return session_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const KeptFd& socket(Locked /*lock*/) const { return socket_; }
  [[nodiscard]] shared::WakeWord& own_wake_word() const { return view_.wake_word(side_); }
  [[nodiscard]] bool streams() const { return streams_; }
  // Only with streams().
  [[nodiscard]] shared::RequestWord& request_word(std::uint8_t slot) const { return view_.request_words()[slot]; }
  // At a sender: the receiver's group, or empty. Only a member has a load.
  [[nodiscard]] const std::string& group() const { return group_; }
  [[nodiscard]] shared::MemberLoad& load() const { return *reinterpret_cast<shared::MemberLoad*>(load_.data()); }

  // Wakes the other side if it waits for one of these changes, which a sequentially consistent write or fence precedes.
  void ring(Locked /*lock*/, std::uint32_t changes) const {
    if ((peers_wake_word_.word.load() & changes) != 0) wake_peer(changes);
  }

  // The other side has left, or this one has. Nothing more is lent, and nobody is woken.
  [[nodiscard]] bool closed(Locked /*lock*/) const { return closed_; }
  void close(Locked /*lock*/) {
    closed_ = true;
    socket_.reset();
  }
  // Its end takes nothing more from it. It is closed first.
  [[nodiscard]] bool detached(Locked /*lock*/) const { return detached_; }
  // This end has cut it, for garbage.
  [[nodiscard]] bool damaged(Locked /*lock*/) const { return damaged_; }
  void detach(Locked lock, bool damaged) {
    assert(closed_);
    damaged_ = damaged;
    detached_ = true;
    borrower.return_strays(lock, damaged);
    borrower.forget_buffers(lock, 0);
  }

 private:
  [[gnu::noinline, gnu::cold]] void wake_peer(std::uint32_t changes) const;

  Session& session_;
  const std::uint64_t id_;
  const shared::Side side_;
  const MappedFile memory_;
  const shared::Link view_;
  shared::WakeWord& peers_wake_word_ = view_.wake_word(other(side_));
  const bool streams_;
  const std::string group_;
  const MappedFile load_;
  KeptFd socket_;
  bool closed_;
  bool detached_ = false;
  bool damaged_ = false;

 public:
  Lender lender;
  Borrower borrower;
  Guarded<Unanswered, Locked> unanswered;
};

}  // namespace tensord::detail
