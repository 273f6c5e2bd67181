#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The channels' part of messages.hpp.
namespace tensord::wire {

struct Join {
  std::string channel;
  bool receiver = false;
  bool latest = false;
  std::uint32_t depth = 0;
  std::uint32_t max_held = 0;
  bool streams = false;
  std::string group;
  bool operator==(const Join&) const = default;
};

struct Joined {
  std::uint64_t end = 0;
  bool operator==(const Joined&) const = default;
};

struct Leave {
  std::uint64_t end = 0;
  std::uint64_t link = 0;
  bool operator==(const Leave&) const = default;
};

struct ListLinks {
  std::uint64_t end = 0;
  bool operator==(const ListLinks&) const = default;
};

struct LinkRecord {
  std::uint64_t link = 0;
  bool closed = false;
  bool latest = false;
  std::uint32_t depth = 0;
  std::uint32_t max_held = 0;
  std::uint64_t readable = 0;
  std::uint64_t blocking = 0;
  std::vector<std::uint64_t> allowances;
  bool streams = false;
  std::string group;
  bool operator==(const LinkRecord&) const = default;
};

struct Links {
  std::vector<LinkRecord> links;
  bool ever_linked = false;
  std::uint64_t lost = 0;
  bool operator==(const Links&) const = default;
};

struct OpenLink {
  std::uint64_t end = 0;
  std::uint64_t link = 0;
  bool operator==(const OpenLink&) const = default;
};

struct LinkOpened {
  std::uint64_t end = 0;
  std::uint64_t link = 0;
  bool operator==(const LinkOpened&) const = default;
};

struct Freeze {
  std::vector<std::uint64_t> holds;
  bool operator==(const Freeze&) const = default;
};

struct Inspect {
  std::uint64_t lane = 0;
  std::uint64_t buffer = 0;
  bool again = false;
  bool operator==(const Inspect&) const = default;
};

struct Borrow {
  std::uint64_t lane = 0;
  std::vector<std::uint64_t> buffers;
  bool operator==(const Borrow&) const = default;
};

struct ListChannels {
  bool operator==(const ListChannels&) const = default;
};

struct EndRecord {
  std::string channel;
  std::uint64_t end = 0;
  std::uint64_t client = 0;
  std::int32_t pid = 0;
  std::uint32_t uid = 0;
  std::string command;
  std::uint64_t age = 0;
  bool receiver = false;
  bool latest = false;
  std::uint32_t depth = 0;
  std::uint64_t messages = 0;
  std::uint64_t queued = 0;
  std::uint64_t kept = 0;
  std::uint64_t dropped = 0;
  std::string group;
  bool operator==(const EndRecord&) const = default;
};

struct Channels {
  std::vector<EndRecord> ends;
  bool operator==(const Channels&) const = default;
};

}  // namespace tensord::wire
