#pragma once

#include "broker/disk/disks.hpp"
#include "broker/policy/access.hpp"
#include "broker/reports/name_feed.hpp"

namespace tensord::broker {

// Tells clients which names have changed. It reads that from the records, so it misses no way in which a name can come
// or go, and it is shown them only while there is a watch.
//
// Watches of one prefix, user and rights share a feed, which gets only the changes that those rights show. They are no
// part of the State: the client of a watch that is lost lists the names anew. So the watches that are furthest behind
// can be given up, which is what bounds a user's feeds.
class Watches final : private Watcher {
 public:
  static constexpr std::uint64_t kMostBytesOfUser = 8 * kMiB;

  Watches(Context& context, const Access& access, const Disks& disks)
      : context_(context), access_(access), disks_(disks) {}

  Outcome serve(Call& call, const wire::Watch& request);
  void serve(ClientId client, const wire::Unwatch& request) { end({client, request.watch}); }
  void end_all_of(ClientId client);

 private:
  struct Audience {
    Uid uid = 0;
    std::uint64_t readable_pools = 0;

    auto operator<=>(const Audience&) const = default;
  };
  struct Feed {
    NameFeed changed;
    std::set<std::uint64_t> awaiting;  // The ids of the topics that its next change wakes.
  };
  using Feeds = std::map<std::string, std::map<Audience, Feed>, std::less<>>;  // By prefix.
  struct Watch {
    Feeds::iterator prefix;
    Audience audience;
    Topic topic;
    std::uint64_t position = 0;

    [[nodiscard]] Feed& feed() const { return prefix->second.at(audience); }
  };
  struct Usage {
    std::uint64_t watches = 0;
    std::uint64_t bytes = 0;
  };
  // A name at one moment.
  struct Sight {
    std::uint64_t revision = 0;
    std::uint64_t pools = 0;

    // 0 if the name is missing for them.
    [[nodiscard]] std::uint64_t revision_for(const Audience& audience) const {
      return (pools & ~audience.readable_pools) == 0 ? revision : 0;
    }
  };

  wire::NameChanges begin(WatchKey key, const Audience& audience, const std::string& prefix);
  Outcome next_page(const Watch& watch);
  void end(WatchKey key);

  void before(const Record& record) override;
  template <class Afterwards>
  void note(const std::string& name, const Afterwards& afterwards);
  void give_up_slowest_of(Uid uid);

  [[nodiscard]] Sight sight_of(const Name& name) const {
    return {name.revision, context_.state().pools_of(name.value)};
  }
  static Sight sight_of(const Copy& copy) { return {copy.revision, std::uint64_t{1} << copy.pool}; }
  [[nodiscard]] Sight on_disk(const std::string& name) const;
  [[nodiscard]] Sight in_memory_or(const std::string& name, Sight otherwise) const;

  Context& context_;
  const Access& access_;
  const Disks& disks_;
  Feeds feeds_;
  std::map<std::size_t, std::size_t> prefix_lengths_;  // How many prefixes have each.
  std::map<WatchKey, Watch> watches_;
  std::map<Uid, Usage> users_;
  std::uint64_t last_watch_ = 0;
  // How many changes have been sent in the event at that time.
  Nanos turn_ = 0;
  std::size_t sent_in_turn_ = 0;
};

}  // namespace tensord::broker
