#pragma once

#include "broker/disk/disks.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// Lists the names that the asker may read, in memory and on disks, a page at a time. It reads no disk.
class NameReport {
 public:
  NameReport(const Context& context, const Access& access, const Disks& disks)
      : context_(context), access_(access), disks_(disks) {}

  [[nodiscard]] Outcome serve(Call& call, const wire::ListNames& list) const;

 private:
  [[nodiscard]] std::vector<ClientId> clients_of(std::int32_t pid) const;
  [[nodiscard]] std::optional<wire::NameRecord> describe_if_held(const std::string& key, const Peer& asker,
                                                                 const std::vector<ClientId>& holders) const;
  [[nodiscard]] std::optional<wire::NameRecord> describe(const std::string& key, const Peer& asker) const;

  const Context& context_;
  const Access& access_;
  const Disks& disks_;
};

}  // namespace tensord::broker
