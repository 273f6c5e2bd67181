#pragma once

#include "broker/channels/channels.hpp"
#include "broker/objects/name_editor.hpp"

namespace tensord::broker {

// Serves callers that give up. Their call stops waiting, and if it has been answered already, the client loses whatever
// that answer gave it, since it will never use or release that.
class Cancellation {
 public:
  Cancellation(Context& context, Holds& holds, NameEditor& names, Channels& channels)
      : context_(context), holds_(holds), names_(names), channels_(channels) {}

  void serve(ClientId client, const wire::Cancel& cancel);
  void serve(ClientId client, const wire::Expire& expire) { context_.waits().expire(client, expire.id); }

 private:
  // The compiler insists on one for each result of a cancellable request.
  static void take_back(ClientId /*client*/, const wire::Done& /*done*/) {}
  void take_back(ClientId client, const wire::Grant& grant) { holds_.release(client, grant.hold); }
  void take_back(ClientId client, const wire::Grants& grants) { release(client, grants.grants); }
  void take_back(ClientId client, const wire::Found& found) { release(client, found.grants); }
  void take_back(ClientId client, const wire::FoundMany& found) { release(client, found.grants); }
  void take_back(ClientId client, const wire::Elected& elected) { names_.resign(client, elected.name); }
  void take_back(ClientId client, const wire::Joined& joined) { channels_.remove_end(client, joined.end); }
  void release(ClientId client, const std::vector<wire::Grant>& grants);

  Context& context_;
  Holds& holds_;
  NameEditor& names_;
  Channels& channels_;
};

}  // namespace tensord::broker
