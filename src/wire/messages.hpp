#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "wire/channel_messages.hpp"

// The messages of proto/tensord.proto, which says what each field means, as plain structs. Only the codec sees
// protobuf.
namespace tensord::wire {

struct Done {
  bool operator==(const Done&) const = default;
};

struct Failure {
  std::uint32_t code = 0;
  std::string message;
  bool operator==(const Failure&) const = default;
};

struct Hello {
  std::uint32_t version = 0;
  std::vector<std::string> features;
  std::string secret;
  bool resume = false;
  bool operator==(const Hello&) const = default;
};

struct Pool {
  std::string name;
  std::uint32_t memory = 0;
  bool readable = false;
  bool writable = false;
  std::string device{};
  bool operator==(const Pool&) const = default;
};

struct Welcome {
  std::uint32_t version = 0;
  std::vector<std::string> features;
  std::vector<Pool> pools;
  bool operator==(const Welcome&) const = default;
};

struct Fork {
  std::string secret;
  std::uint64_t number = 0;
  std::uint64_t first_loan = 0;
  std::uint32_t loans = 0;
  bool operator==(const Fork&) const = default;
};

struct Cancel {
  std::uint64_t id = 0;
  bool operator==(const Cancel&) const = default;
};

struct Expire {
  std::uint64_t id = 0;
  bool operator==(const Expire&) const = default;
};

struct Allocate {
  std::uint32_t pool = 0;
  std::uint64_t length = 0;
  std::uint64_t timeout = 0;
  std::uint32_t spares = 0;
  bool operator==(const Allocate&) const = default;
};

struct Grant {
  std::uint64_t hold = 0;
  std::uint64_t buffer = 0;
  std::uint32_t pool = 0;
  std::uint64_t segment = 0;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  std::uint64_t size = 0;
  std::uint32_t cell = 0;
  bool writable = false;
  bool frozen = false;
  bool zeroed = false;
  bool operator==(const Grant&) const = default;
};

struct Grants {
  std::vector<Grant> grants;
  bool operator==(const Grants&) const = default;
};

struct Attachment {
  std::uint64_t segment = 0;
  std::uint32_t pool = 0;
  std::uint64_t size = 0;
  bool writable = false;
  std::string shm_name;
  bool keeps_memory = false;
  bool sparse = false;
  bool operator==(const Attachment&) const = default;
};

struct Open {
  std::uint64_t hold = 0;
  bool operator==(const Open&) const = default;
};

struct Opened {
  Grant grant;
  bool operator==(const Opened&) const = default;
};

struct Pin {
  std::uint64_t hold = 0;
  bool operator==(const Pin&) const = default;
};

struct Pinned {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool operator==(const Pinned&) const = default;
};

struct Inspected {
  Grant grant;
  bool again = false;
  bool operator==(const Inspected&) const = default;
};

struct Import {
  std::uint32_t pool = 0;
  std::uint64_t size = 0;
  bool writable = false;
  std::string watcher;
  bool operator==(const Import&) const = default;
};

struct AwaitReturns {
  std::vector<std::uint64_t> taken;
  std::uint64_t timeout = 0;
  bool operator==(const AwaitReturns&) const = default;
};

struct Returns {
  std::vector<std::uint64_t> segments;
  bool operator==(const Returns&) const = default;
};

struct Release {
  std::vector<std::uint64_t> holds;
  bool operator==(const Release&) const = default;
};

struct CountHolders {
  std::uint64_t hold = 0;
  bool operator==(const CountHolders&) const = default;
};

struct Holders {
  std::uint64_t others = 0;
  std::vector<std::uint64_t> own;
  bool operator==(const Holders&) const = default;
};

struct Reclaim {
  std::uint64_t hold = 0;
  std::uint64_t timeout = 0;
  bool operator==(const Reclaim&) const = default;
};

struct Trim {
  std::string pool;
  bool operator==(const Trim&) const = default;
};

struct Trimmed {
  std::uint64_t bytes = 0;
  bool operator==(const Trimmed&) const = default;
};

struct Content {
  bool bundle = false;
  std::uint64_t tensors = 0;
  std::string index;
  bool index_in_buffer = false;
  std::string annotations;
  bool operator==(const Content&) const = default;
};

struct Index {
  std::string keys;
  std::vector<std::uint32_t> key_lengths;
  std::vector<std::uint32_t> parts;
  std::vector<std::uint32_t> dtypes;
  std::vector<std::uint32_t> ranks;
  std::vector<std::uint64_t> offsets;
  std::vector<std::uint32_t> flags;
  std::vector<std::uint32_t> bases;
  std::vector<std::int64_t> shapes;
  std::vector<std::int64_t> strides;
  std::vector<std::uint32_t> images;
  bool operator==(const Index&) const = default;
};

struct Annotations {
  std::map<std::string, std::string> meta;
  std::string path;
  std::string real_path;
  std::string fingerprint;
  std::uint64_t revision = 0;
  bool operator==(const Annotations&) const = default;
};

struct Value {
  std::vector<std::uint64_t> holds;
  Content content;
  bool operator==(const Value&) const = default;
};

struct Found {
  std::vector<Grant> grants;
  Content content;
  std::uint64_t revision = 0;
  bool operator==(const Found&) const = default;
};

struct Put {
  std::string name;
  Value value;
  bool writable = false;
  bool conditional = false;
  std::uint64_t replace_up_to = 0;
  std::uint64_t ttl = 0;
  bool evictable = false;
  bool persist = false;
  bool exactly = false;
  bool keep_retention = false;
  bool operator==(const Put&) const = default;
};

struct Persist {
  std::string name;
  std::uint64_t revision = 0;
  bool operator==(const Persist&) const = default;
};

struct Published {
  std::uint64_t revision = 0;
  bool operator==(const Published&) const = default;
};

struct WritableElsewhere {
  std::vector<std::uint32_t> parts;
  bool operator==(const WritableElsewhere&) const = default;
};

struct Get {
  std::string name;
  std::uint64_t newer_than = 0;
  std::uint64_t timeout = 0;
  bool writable = false;
  bool elect = false;
  bool operator==(const Get&) const = default;
};

struct Elected {
  std::string name;
  bool operator==(const Elected&) const = default;
};

struct Resign {
  std::string name;
  bool operator==(const Resign&) const = default;
};

struct Remove {
  std::string name;
  bool operator==(const Remove&) const = default;
};

struct PutMany {
  std::vector<Put> puts;
  bool operator==(const PutMany&) const = default;
};

struct GetMany {
  std::vector<std::string> names;
  bool peek = false;
  bool operator==(const GetMany&) const = default;
};

struct ContainsMany {
  std::vector<std::string> names;
  bool operator==(const ContainsMany&) const = default;
};

struct RemoveMany {
  std::vector<std::string> names;
  bool operator==(const RemoveMany&) const = default;
};

struct Revisions {
  std::vector<std::uint64_t> revisions;
  bool operator==(const Revisions&) const = default;
};

struct FoundItem {
  std::uint32_t parts = 0;
  Content content;
  std::uint64_t revision = 0;
  bool operator==(const FoundItem&) const = default;
};

struct FoundMany {
  std::vector<Grant> grants;
  std::vector<FoundItem> items;
  bool operator==(const FoundMany&) const = default;
};

struct Watch {
  std::uint64_t watch = 0;
  std::uint64_t position = 0;
  std::string prefix;
  std::uint64_t timeout = 0;
  bool operator==(const Watch&) const = default;
};

struct NameChange {
  std::string name;
  std::uint64_t revision = 0;
  bool operator==(const NameChange&) const = default;
};

struct NameChanges {
  std::uint64_t position = 0;
  std::vector<NameChange> changes;
  bool more = false;
  bool operator==(const NameChanges&) const = default;
};

struct Unwatch {
  std::uint64_t watch = 0;
  bool operator==(const Unwatch&) const = default;
};

struct Share {
  std::string ticket;
  Value value;
  std::uint64_t ttl = 0;
  std::uint32_t claims = 0;
  std::string sponsor;
  bool operator==(const Share&) const = default;
};

struct Claim {
  std::string ticket;
  bool operator==(const Claim&) const = default;
};

struct SetGradient {
  std::uint64_t hold = 0;
  std::uint32_t base = 0;
  Value value;
  bool operator==(const SetGradient&) const = default;
};

struct GetGradient {
  std::uint64_t hold = 0;
  std::uint32_t base = 0;
  bool operator==(const GetGradient&) const = default;
};

struct ListNames {
  std::string prefix;
  std::string after;
  bool exact = false;
  std::int32_t held_by = 0;
  bool operator==(const ListNames&) const = default;
};

struct NameRecord {
  std::string name;
  std::uint32_t pool = 0;
  std::uint64_t revision = 0;
  std::uint64_t bytes = 0;
  bool writable = false;
  std::uint32_t owner = 0;
  std::uint64_t age = 0;
  Content content;
  std::uint64_t ttl = 0;
  bool evictable = false;
  bool persistent = false;
  bool only_on_disk = false;
  std::vector<std::uint64_t> held{};
  bool operator==(const NameRecord&) const = default;
};

struct Names {
  std::vector<NameRecord> names;
  std::string next;
  bool operator==(const Names&) const = default;
};

struct ListPools {
  bool operator==(const ListPools&) const = default;
};

struct PoolRecord {
  std::string name;
  std::uint32_t memory = 0;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t reserved_bytes = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t buffers = 0;
  std::uint64_t pooled_bytes = 0;
  std::uint64_t padding_bytes = 0;
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t returned = 0;
  bool operator==(const PoolRecord&) const = default;
};

struct Pools {
  std::vector<PoolRecord> pools;
  bool operator==(const Pools&) const = default;
};

struct ListClients {
  std::string holding;
  bool operator==(const ListClients&) const = default;
};

struct ClientRecord {
  std::uint64_t id = 0;
  std::int32_t pid = 0;
  std::uint32_t uid = 0;
  std::string command;
  std::uint64_t buffers = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t cached_bytes = 0;
  std::uint64_t age = 0;
  bool operator==(const ClientRecord&) const = default;
};

struct Clients {
  std::vector<ClientRecord> clients;
  bool operator==(const Clients&) const = default;
};

struct ListHolds {
  std::int32_t pid = 0;
  std::uint64_t client = 0;
  std::uint32_t slot = 0;
  bool operator==(const ListHolds&) const = default;
};

struct HoldRecord {
  std::uint64_t buffer = 0;
  std::uint64_t bytes = 0;
  std::uint64_t age = 0;
  std::string former_name;
  std::uint64_t former_revision = 0;
  bool operator==(const HoldRecord&) const = default;
};

struct HoldList {
  std::vector<HoldRecord> holds;
  std::uint64_t client = 0;
  std::uint32_t slot = 0;
  bool operator==(const HoldList&) const = default;
};

struct GetMetrics {
  bool operator==(const GetMetrics&) const = default;
};

struct Metrics {
  std::string text;
  bool operator==(const Metrics&) const = default;
};

struct GetStatus {
  bool operator==(const GetStatus&) const = default;
};

struct Status {
  std::int32_t pid = 0;
  std::string version;
  std::uint64_t uptime = 0;
  std::uint64_t clients = 0;
  std::uint64_t names = 0;
  std::uint64_t tickets = 0;
  std::uint64_t waiting = 0;
  std::uint64_t requests = 0;
  bool operator==(const Status&) const = default;
};

// std::monostate stands for a call or a result that this version does not know. Each request has a row in
// request_traits.hpp.
using Call = std::variant<std::monostate, Hello, Fork, Cancel, Allocate, Release, Open, Put, Get, Resign, Remove, Share,
                          Claim, CountHolders, Reclaim, SetGradient, GetGradient, Trim, ListNames, ListPools,
                          ListClients, GetStatus, Join, Leave, ListLinks, OpenLink, Freeze, Inspect, Borrow,
                          ListChannels, Import, AwaitReturns, GetMetrics, Expire, PutMany, GetMany, ContainsMany,
                          RemoveMany, Pin, Persist, Watch, Unwatch, ListHolds>;
using Result = std::variant<std::monostate, Failure, Done, Welcome, Grant, Opened, Published, WritableElsewhere, Found,
                            Elected, Holders, Trimmed, Names, Pools, Clients, Status, Grants, Joined, Links, LinkOpened,
                            Inspected, Channels, Returns, Metrics, Revisions, FoundMany, Pinned, NameChanges, HoldList>;

struct Request {
  std::uint64_t id = 0;
  std::vector<std::uint64_t> received;
  std::uint32_t descriptors = 0;
  Call call;
  bool operator==(const Request&) const = default;
};

struct Reply {
  std::uint64_t id = 0;
  std::vector<Attachment> attachments;
  std::vector<std::uint64_t> retired;
  Result result;
  bool operator==(const Reply&) const = default;
};

}  // namespace tensord::wire
