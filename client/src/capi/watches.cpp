// Watches of names.

#include "capi/boundary.hpp"

struct tensord_watch {
  tensord::Watch watch;
};

using namespace tensord;
using namespace tensord::capi;

tensord_code tensord_client_watch(const tensord_client* client, const char* prefix, tensord_watch** watch) {
  return produce_handle(watch, [&] { return of(client).watch(or_empty(prefix)); });
}

void tensord_watch_close(tensord_watch* watch) { delete watch; }

tensord_code tensord_watch_recv(const tensord_watch* watch, double timeout, tensord_name_event** event) {
  return produce(event, [&] { return owned_event(need(watch, "the watch")->watch.recv(Seconds(timeout))); });
}

tensord_code tensord_watch_synced(const tensord_watch* watch, bool* synced) {
  return produce(synced, [&] { return need(watch, "the watch")->watch.synced(); });
}
