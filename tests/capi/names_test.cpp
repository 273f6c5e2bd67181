#include <unistd.h>

#include "capi/fixture.hpp"

namespace tensord::test {
namespace {

TEST_F(CClient, PutsANameOnlyIfItHasARevision) {
  ASSERT_OK(tensord_zeros(nullptr, 0, TENSORD_UINT8, &tensor));
  ASSERT_OK(tensord_value_from_tensor(tensor, &value));
  std::uint64_t revision = 0;
  ASSERT_OK(tensord_client_put_if_revision(client, "a", value, 0, nullptr, &revision));
  EXPECT_EQ(tensord_client_put_if_revision_persistent(client, "a", value, revision, nullptr, nullptr),
            TENSORD_UNSUPPORTED);
  ASSERT_OK(tensord_client_put_if_revision(client, "a", value, revision, nullptr, nullptr));
  EXPECT_EQ(tensord_client_put_if_revision(client, "a", value, revision, nullptr, &revision), TENSORD_CHANGED);
  EXPECT_EQ(revision, 0U);
}

TEST_F(CClient, PatchesABundle) {
  ASSERT_OK(tensord_zeros(nullptr, 0, TENSORD_UINT8, &tensor));
  const char* key = "first";
  ASSERT_OK(tensord_value_from_bundle(&key, &tensor, 1, &value));
  std::uint64_t first = 0;
  ASSERT_OK(tensord_client_put(client, "a", value, nullptr, &first));
  tensord_value_close(value);
  key = "second";
  ASSERT_OK(tensord_value_from_bundle(&key, &tensor, 1, &value));

  tensord_patch_options options = TENSORD_PATCH_OPTIONS_INIT;
  options.if_revision = &first;
  ASSERT_OK(tensord_client_patch(client, "a", value, &options, nullptr));
  EXPECT_EQ(tensord_client_patch(client, "a", value, &options, nullptr), TENSORD_CHANGED);
  std::uint64_t last = 0;
  ASSERT_OK(tensord_client_patch(client, "a", value, nullptr, &last));
  const NameInfo info = daemon.connect().info("a");
  EXPECT_EQ(std::pair(info.revision, info.tensors), (std::pair<std::uint64_t, std::uint64_t>(last, 2)));
}

TEST_F(CClient, WatchesNames) {
  const std::uint64_t revision = daemon.connect().put("a", zeros({1}, DType::uint8));
  tensord_watch* watch = nullptr;
  ASSERT_OK(tensord_client_watch(client, nullptr, &watch));
  tensord_name_event* event = nullptr;
  for (const bool removed : {false, true}) {
    bool synced = false;
    ASSERT_OK(tensord_watch_synced(watch, &synced));
    EXPECT_EQ(synced, removed);
    if (removed) daemon.connect().remove("a");
    ASSERT_OK(tensord_watch_recv(watch, TENSORD_FOREVER, &event));
    EXPECT_EQ((NameEvent{event->name, event->revision, event->removed}), (NameEvent{"a", revision, removed}));
    tensord_free(event);
  }
  EXPECT_EQ(tensord_watch_recv(watch, 0, &event), TENSORD_TIMEOUT);
  EXPECT_EQ(event, nullptr);
  EXPECT_EQ(tensord_watch_recv(nullptr, 0, &event), TENSORD_INVALID_ARGUMENT);
  tensord_watch_close(watch);
}

TEST_F(CClient, ListsWhatAProcessHolds) {
  const std::uint64_t revision = daemon.connect().put("a", zeros({256}, DType::uint8));
  ASSERT_OK(tensord_client_get(client, "a", nullptr, &value));
  tensord_holding_info** holdings = nullptr;
  std::size_t count = 0;
  ASSERT_OK(tensord_client_holdings(client, ::getpid(), &holdings, &count));
  ASSERT_EQ(count, 1U);
  const tensord_holding_info& held = *holdings[0];
  EXPECT_EQ(std::tuple(std::string(held.name), held.revision, held.current, held.buffers, held.held_bytes),
            std::tuple("a", revision, true, 1U, 256U));
  tensord_free(holdings);
}

}  // namespace
}  // namespace tensord::test
