#pragma once

#include <poll.h>

#include "base/mapped_file.hpp"
#include "base/random.hpp"
#include "base/time.hpp"
#include "shared/ledger.hpp"
#include "support/daemon.hpp"
#include "wire/limits.hpp"
#include "wire/socket.hpp"

namespace tensord::test {

// A connection that speaks proto/tensord.proto and nothing more.
class RawConnection {
 public:
  explicit RawConnection(const std::string& path) : socket_(wire::connect_to(path)) {
    if (!socket_) fail_errno("cannot connect to ", path);
  }

  void send_bytes(std::string_view bytes, const std::vector<int>& descriptors = {}) const {
    if (!wire::send_all(socket_.get(), bytes, descriptors)) fail_errno("cannot send");
  }
  void send(const wire::Request& request, const std::vector<int>& descriptors = {}) const {
    std::string bytes;
    wire::append_frame(request, bytes);
    send_bytes(bytes, descriptors);
  }
  // Returns once a reply has begun to arrive.
  void await_reply() const {
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    if (::poll(&readable, 1, 60000) != 1) fail(Code::timeout, "the daemon does not answer");
  }

  // Throws Code::closed at the connection's end.
  wire::Reply receive() {
    std::optional<std::string_view> frame;
    while (!(frame = inbox_.next_frame())) {
      await_reply();
      if (inbox_.receive(socket_.get(), true) == wire::Inbox::Arrival::closed) fail(Code::closed, "the daemon hung up");
    }
    wire::Reply reply;
    if (!wire::decode(*frame, reply)) fail(Code::system, "the reply is malformed");
    std::vector<Fd> descriptors = reply.attachments.empty() ? std::vector<Fd>() : inbox_.take_descriptors();
    for (std::size_t index = 0; index < reply.attachments.size(); ++index) {
      attached[reply.attachments[index].segment] = {reply.attachments[index], std::move(descriptors.at(index))};
    }
    return reply;
  }

  // Throws a Failure.
  template <class Result>
  Result expect(std::uint64_t id) {
    const wire::Reply reply = receive();
    if (reply.id != id) fail(Code::system, "the reply is to request ", reply.id, " and not ", id);
    if (const auto* failure = std::get_if<wire::Failure>(&reply.result)) fail(Code(failure->code), failure->message);
    return std::get<Result>(reply.result);
  }

  // The latest attachment of each segment. A control table is segment 0.
  std::map<std::uint64_t, std::pair<wire::Attachment, Fd>> attached;

 private:
  Fd socket_;
  wire::Inbox inbox_{wire::kMaxReplyBytes};
};

struct RawLedger {
  [[nodiscard]] shared::LedgerHeader& header() const { return shared::Ledger(mapped.data()).header(); }

  Fd file = sealed_memfd("ledger", shared::kLedgerBytes);
  MappedFile mapped{file.get(), 0, shared::kLedgerBytes, MappedFile::Access::write};
};

// The protocol's smallest client, which needs no ledger.
class RawClient : public RawConnection {
 public:
  explicit RawClient(const Daemon& daemon, const RawLedger* ledger = nullptr)
      : RawConnection(daemon.socket()), path_(daemon.socket()) {
    auto [ours, theirs] = wire::socket_pair();
    lifeline = std::move(ours);
    std::vector<int> descriptors{theirs.get()};
    if (ledger != nullptr) descriptors.push_back(ledger->file.get());
    send({.id = ++last_id,
          .descriptors = ledger != nullptr ? 2U : 1U,
          .call = wire::Hello{.version = 1, .secret = secret}},
         descriptors);
    welcome = expect<wire::Welcome>(last_id);
  }

  void resume() {
    RawConnection next(path_);
    next.send({.id = ++last_id, .call = wire::Hello{.version = 1, .secret = secret, .resume = true}});
    next.expect<wire::Welcome>(last_id);
    static_cast<RawConnection&>(*this) = std::move(next);
  }

  std::uint64_t start(wire::Call call) {
    send({.id = ++last_id, .call = std::move(call)});
    return last_id;
  }
  template <class Result>
  Result ask(wire::Call call) {
    return expect<Result>(start(std::move(call)));
  }
  wire::Grant allocate(std::uint64_t length) { return ask<wire::Grant>(wire::Allocate{.length = length}); }
  wire::PoolRecord pool() { return ask<wire::Pools>(wire::ListPools{}).pools.at(0); }

  MappedFile map(const wire::Grant& grant) {
    const auto& [attachment, file] = attached.at(grant.segment);
    return {file.get(), 0, attachment.size, attachment.writable ? MappedFile::Access::write : MappedFile::Access::read};
  }

  const std::string secret = random_token();
  Fd lifeline;
  wire::Welcome welcome;
  std::uint64_t last_id = 0;

 private:
  std::string path_;
};

}  // namespace tensord::test
