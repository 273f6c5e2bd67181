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

}  // namespace
}  // namespace tensord::test
