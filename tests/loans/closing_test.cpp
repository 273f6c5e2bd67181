// A thread that opens a message lets go of the session's lock, and another may close the client just then. No public
// call stops there, so this test takes the receiver's steps itself.

#include "channel/channel_link.hpp"
#include "channel/fixture.hpp"
#include "session/client_state.hpp"

namespace tensord::test {
namespace {

std::shared_ptr<detail::ChannelLink> join_as_receiver(detail::Session& session) {
  const auto end = session.ask<wire::Joined>(wire::Join{.channel = "c", .receiver = true, .depth = 2}).end;
  const wire::LinkRecord record = session.ask<wire::Links>(wire::ListLinks{end}).links.at(0);
  const detail::Response opened = session.call(wire::OpenLink{end, record.link});
  MappedFile memory(opened.descriptors.at(0).get(), 0, shared::Link::bytes(detail::ChannelLink::terms_of(record)),
                    MappedFile::Access::write);
  return std::make_shared<detail::ChannelLink>(session, record, shared::Side::receiver, std::move(memory), Fd(),
                                               MappedFile());
}

TEST_F(Channel, AMessageIsNotOpenedOnceItsClientHasEnded) {
  const Sender tx = client.sender("c");
  const auto session = detail::ClientState::of(other).session().shared_from_this();
  const auto link = join_as_receiver(*session);
  const auto open_next = [&] {
    // It must outlast the lock, which its release takes.
    detail::StorageRef part;
    detail::Envelope envelope;
    detail::Lock lock = session->lock();
    return link->borrower.take(lock, envelope) == detail::Borrower::Arrival::message &&
           link->borrower.open(lock, envelope, {&part, 1});
  };
  // The same buffer, so that the second needs no request.
  const Tensor tensor = numbered(client, 7);
  for (int count = 0; count < 2; ++count) tx.send(tensor);
  ASSERT_TRUE(open_next());
  other.close();
  EXPECT_ERROR(closed, "client was closed", open_next());
}

}  // namespace
}  // namespace tensord::test
