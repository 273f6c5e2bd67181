#include "session/client_state.hpp"

namespace tensord {

std::string_view to_string(Policy policy) { return policy == Policy::latest ? "latest" : "block"; }

std::vector<ChannelDetails> Client::channel_details() const {
  std::vector<ChannelDetails> channels;
  for (wire::EndRecord& end : detail::ClientState::of(*this).session().ask<wire::Channels>(wire::ListChannels{}).ends) {
    if (channels.empty() || channels.back().name != end.channel) channels.push_back({std::move(end.channel)});
    (end.receiver ? channels.back().receivers : channels.back().senders)
        .push_back({{end.end, end.client, end.pid, end.uid, std::move(end.command), to_seconds(end.age), end.messages,
                     end.latest ? Policy::latest : Policy::block, end.depth, end.queued, end.kept, end.dropped},
                    std::move(end.group)});
  }
  return channels;
}

std::vector<ChannelInfo> Client::channels() const {
  std::vector<ChannelInfo> channels;
  for (auto& [name, senders, receivers] : channel_details())
    channels.push_back({std::move(name), {senders.begin(), senders.end()}, {receivers.begin(), receivers.end()}});
  return channels;
}

}  // namespace tensord
