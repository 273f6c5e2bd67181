#pragma once

#include "broker/policy/access.hpp"

namespace tensord::broker {

// Chooses whom an end is linked to: all of the other side that the rights allow. But a sender that does not know groups
// gives each message to all its links, so it gets only one member of each group.
class Partners {
 public:
  Partners(const Context& context, const Access& access) : context_(context), access_(access) {}

  // For an end that is about to join.
  [[nodiscard]] std::vector<EndId> of(const End& end) const;
  // The member of the group that has the fewest links, among those that the sender may send to. 0 if there is none.
  [[nodiscard]] EndId member_for(const End& sender, const std::string& group) const;
  // Any one member, or 0.
  [[nodiscard]] EndId any_member(const std::string& channel, const std::string& group) const;

 private:
  [[nodiscard]] bool may_link(const End& one, const End& other) const;
  [[nodiscard]] bool has_member(EndId sender, const std::string& group) const;

  const Context& context_;
  const Access& access_;
};

}  // namespace tensord::broker
