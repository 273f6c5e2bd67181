#pragma once

#include "channel/channel_link.hpp"
#include "channel/sleeper.hpp"

namespace tensord::detail {

class Session;

// The links of one end of a channel, kept in step with the daemon's list. The daemon announces a change by raising a
// count in the ledger, so a call that finds no news asks nothing. The open links are those in the end's sleeper.
class EndLinks {
 public:
  // What the daemon has listed, with the new links opened.
  struct Listing {
    std::uint64_t news = 0;
    std::uint64_t listings_before = 0;
    wire::Links listed;
    std::vector<std::shared_ptr<ChannelLink>> added;
  };

  EndLinks(Session& session, const wire::Join& join);

  [[nodiscard]] const std::vector<std::shared_ptr<ChannelLink>>& operator()(Locked /*lock*/) const { return links_; }
  // Whether it has had a link, and has none now.
  [[nodiscard]] bool all_gone(Locked /*lock*/) const { return ever_linked_ && links_.empty(); }

  [[nodiscard]] std::uint64_t news() const { return news_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has_seen(Locked /*lock*/, std::uint64_t news) const { return news == news_seen_; }
  [[nodiscard]] bool is_behind(Locked /*lock*/, std::uint64_t news) const {
    return news_seen_ == kNeverListed || news > news_seen_;
  }
  // It rises whenever the daemon's list has been applied.
  [[nodiscard]] std::uint64_t listings(Locked /*lock*/) const { return listings_; }
  // `news` is what news() was before.
  Listing fetch(Lock& lock, std::uint64_t end, std::uint64_t news);
  // Returns false if another call's listing has come first, in which case nobody knows which is the later.
  bool apply(Locked lock, Sleeper& sleeper, Listing listing);

  void close(Locked lock, Sleeper& sleeper, ChannelLink& link) const;
  // Lets go of a link from which nothing more is taken.
  [[gnu::noinline]] void drop(Locked lock, Sleeper& sleeper, ChannelLink& link, bool damaged);

  // Has the sleeper look out for news and for these reasons. Returns whether a message is there already.
  bool watch(Locked lock, Sleeper& sleeper, std::uint32_t reasons) const;
  [[gnu::noinline]] void arm_descriptor(Locked lock, std::uint32_t reasons) const;

  void count_missed(Locked /*lock*/) { ++missed_; }
  // The messages that a receiver has missed, on its present links and its earlier ones.
  [[nodiscard]] std::uint64_t missed(Locked lock) const;

 private:
  static constexpr std::uint64_t kNeverListed = UINT64_MAX;  // The daemon's count never gets there.

  std::shared_ptr<ChannelLink> open(std::uint64_t end, const wire::LinkRecord& record) const;

  Session& session_;
  const bool receiver_;
  const bool latest_;
  const std::atomic<std::uint64_t>& news_;
  std::uint64_t news_seen_ = kNeverListed;
  std::vector<std::shared_ptr<ChannelLink>> links_;
  std::uint64_t last_link_ = 0;
  std::uint64_t listings_ = 0;
  bool ever_linked_ = false;
  std::uint64_t missed_ = 0;  // Apart from what the present links count.
  std::uint64_t lost_ = 0;    // The daemon's last count of what the group has lost.
};

}  // namespace tensord::detail
