// The results that tensord_free() releases: strings, records, and lists of them.

#include <algorithm>
#include <cstdlib>

#include "capi/boundary.hpp"

namespace tensord::capi {
namespace {

// One allocation for a result and all that it points to. The result is laid out twice: first to measure it, with
// nothing written, and then for real.
class Block {
 public:
  template <class LayOut>
  static auto* build(const LayOut& lay_out) {
    Block block;
    lay_out(block);
    block.start_ = static_cast<std::byte*>(std::malloc(std::max<std::size_t>(std::exchange(block.used_, 0), 1)));
    if (block.start_ == nullptr) throw std::bad_alloc();
    return lay_out(block);
  }

  template <class T>
  T* reserve(std::size_t count) {
    const std::size_t offset = (used_ + alignof(T) - 1) / alignof(T) * alignof(T);
    used_ = offset + count * sizeof(T);
    return start_ != nullptr ? reinterpret_cast<T*>(start_ + offset) : nullptr;
  }

  template <class T>
  T* copy(const T* items, std::size_t count) {
    T* place = reserve<T>(count);
    if (place != nullptr) std::copy_n(items, count, place);
    return place;
  }

  char* add(const std::string& text) { return copy(text.c_str(), text.size() + 1); }

  // The record comes before what it points to, so that its address is the block's.
  template <class Info>
  auto* add(const Info& info) {
    auto* place = reserve<decltype(to_c(info, *this))>(1);
    const auto record = to_c(info, *this);
    if (place != nullptr) *place = record;
    return place;
  }

 private:
  std::byte* start_ = nullptr;
  std::size_t used_ = 0;
};

tensord_pool_info to_c(const PoolInfo& pool, Block& block) {
  return {block.add(pool.name),
          static_cast<tensord_memory>(pool.memory),
          pool.capacity_bytes,
          pool.reserved_bytes,
          pool.used_bytes,
          pool.buffers,
          pool.pooled_bytes,
          pool.padding_bytes,
          pool.hits,
          pool.misses,
          pool.returned,
          pool.hit_ratio};
}

tensord_name_info to_c(const NameInfo& name, Block& block) {
  return {block.add(name.name),
          block.add(name.pool),
          name.revision,
          name.nbytes,
          name.tensors,
          name.is_bundle,
          name.writable,
          name.dtype ? static_cast<tensord_dtype>(*name.dtype) : 0,
          block.copy(name.shape.data(), name.shape.size()),
          name.shape.size(),
          name.owner,
          name.age,
          name.ttl.value_or(kForever.count()),
          name.evictable};
}

tensord_name_details to_c(const NameDetails& name, Block& block) {
  return {block.add<NameInfo>(name), name.resident, name.persistent};
}

tensord_name_event to_c(const NameEvent& event, Block& block) {
  return {block.add(event.name), event.revision, event.removed};
}

tensord_peer_info to_c(const ClientInfo& peer, Block& block) {
  return {peer.id,      peer.pid,        peer.uid,          block.add(peer.command),
          peer.buffers, peer.held_bytes, peer.cached_bytes, peer.age};
}

tensord_holding_info to_c(const HoldingInfo& holding, Block& block) {
  return {block.add(holding.name), holding.revision, holding.current, holding.buffers, holding.held_bytes, holding.age};
}

tensord_status to_c(const Status& status, Block& block) {
  return {status.pid,
          block.add(status.version),
          block.add(status.socket),
          status.uptime,
          status.clients,
          status.names,
          status.tickets,
          status.waiting,
          status.requests};
}

template <class Item>
auto* list_in(Block& block, const std::vector<Item>& items) {
  auto* list = block.reserve<decltype(block.add(items.front()))>(items.size());
  for (std::size_t index = 0; index < items.size(); ++index) {
    auto* item = block.add(items[index]);
    if (list != nullptr) list[index] = item;
  }
  return list;
}

tensord_end_info to_c(const EndInfo& end, Block& block) {
  return {end.id,
          end.client,
          end.pid,
          end.uid,
          block.add(end.command),
          end.age,
          end.messages,
          static_cast<tensord_policy>(end.policy),
          end.depth,
          end.queued,
          end.kept,
          end.dropped};
}

tensord_channel_info to_c(const ChannelInfo& channel, Block& block) {
  return {block.add(channel.name), list_in(block, channel.senders), channel.senders.size(),
          list_in(block, channel.receivers), channel.receivers.size()};
}

tensord_end_details to_c(const EndDetails& end, Block& block) {
  return {block.add<EndInfo>(end), block.add(end.group)};
}

tensord_channel_details to_c(const ChannelDetails& channel, Block& block) {
  return {block.add(channel.name), list_in(block, channel.senders), channel.senders.size(),
          list_in(block, channel.receivers), channel.receivers.size()};
}

template <class Item>
auto* owned(const Item& item) {
  return Block::build([&](Block& block) { return block.add(item); });
}

template <class Item>
auto owned_list(const std::vector<Item>& items) {
  return std::pair(Block::build([&](Block& block) { return list_in(block, items); }), items.size());
}

}  // namespace

char* owned_text(const std::string& text) { return owned(text); }
tensord_name_event* owned_event(const NameEvent& event) { return owned(event); }

}  // namespace tensord::capi

using namespace tensord;
using namespace tensord::capi;

void tensord_free(void* result) { std::free(result); }

tensord_code tensord_client_names(const tensord_client* client, const char* prefix, char*** names, size_t* count) {
  return produce(names, count, [&] { return owned_list(of(client).names(or_empty(prefix))); });
}

tensord_code tensord_client_list(const tensord_client* client, const char* prefix, tensord_name_info*** names,
                                 size_t* count) {
  return produce(names, count, [&] { return owned_list(of(client).list(or_empty(prefix))); });
}

tensord_code tensord_client_clients(const tensord_client* client, const char* holding, tensord_peer_info*** clients,
                                    size_t* count) {
  return produce(clients, count, [&] { return owned_list(of(client).clients(or_empty(holding))); });
}

tensord_code tensord_client_holdings(const tensord_client* client, int32_t pid, tensord_holding_info*** holdings,
                                     size_t* count) {
  return produce(holdings, count, [&] { return owned_list(of(client).holdings(pid)); });
}

tensord_code tensord_client_channels(const tensord_client* client, tensord_channel_info*** channels, size_t* count) {
  return produce(channels, count, [&] { return owned_list(of(client).channels()); });
}

tensord_code tensord_client_channel_details(const tensord_client* client, tensord_channel_details*** channels,
                                            size_t* count) {
  return produce(channels, count, [&] { return owned_list(of(client).channel_details()); });
}

tensord_code tensord_client_pools(const tensord_client* client, tensord_pool_info*** pools, size_t* count) {
  return produce(pools, count, [&] { return owned_list(of(client).pools()); });
}

tensord_code tensord_client_metrics(const tensord_client* client, char** text) {
  return produce(text, [&] { return owned(of(client).metrics()); });
}

tensord_code tensord_client_status(const tensord_client* client, tensord_status** status) {
  return produce(status, [&] { return owned(of(client).status()); });
}

tensord_code tensord_client_info(const tensord_client* client, const char* name, tensord_name_info** info) {
  return produce(info, [&] { return owned(of(client).info(need(name, "the name"))); });
}

tensord_code tensord_client_details(const tensord_client* client, const char* name, tensord_name_details** details) {
  return produce(details, [&] { return owned(of(client).details(need(name, "the name"))); });
}

tensord_code tensord_client_list_details(const tensord_client* client, const char* prefix,
                                         tensord_name_details*** names, size_t* count) {
  return produce(names, count, [&] { return owned_list(of(client).list_details(or_empty(prefix))); });
}
