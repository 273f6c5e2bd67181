#include "channel/departed_links.hpp"

#include "base/at_exit.hpp"
#include "channel/channel_link.hpp"
#include "session/fork.hpp"
#include "session/session.hpp"

namespace tensord::detail {

void DepartedLinks::add(ChannelLink& link) { links_.push_back(link.weak_from_this()); }

void DepartedLinks::free_all(Lock& lock, Session& session) {
  while (!links_.empty()) {
    const std::shared_ptr<ChannelLink> link = links_.back().lock();
    links_.pop_back();
    if (!link || link->borrower.idle() || session.lost()) continue;
    AtExit try_again([&, forks = fork_depth.load()] {
      if (forks == fork_depth) add(*link);
    });
    try {
      link->borrower.trade_loans_for_holds(lock);
    } catch (const Error& error) {
      // After a refusal, as at the limit on holds, the loans are as good as before.
      if (error.code() != Code::out_of_memory && error.code() != Code::permission_denied) throw;
    }
    try_again.dismiss();
  }
  session.sweep_loans();
}

}  // namespace tensord::detail
