#include <array>

#include "capi/fixture.hpp"

namespace tensord::test {
namespace {

TEST_F(CClient, PutsGetsAndRemovesManyNames) {
  const std::int64_t length = 3;
  ASSERT_OK(tensord_client_zeros(client, &length, 1, TENSORD_UINT8, nullptr, &tensor));
  ASSERT_OK(tensord_value_from_tensor(tensor, &value));
  const std::array names{"a", "b", "missing"};
  const std::array values{value, value};
  std::array<std::uint64_t, 2> revisions{};
  ASSERT_OK(tensord_client_put_many(client, names.data(), values.data(), 2, nullptr, nullptr));
  ASSERT_OK(tensord_client_put_many(client, names.data(), values.data(), 2, nullptr, revisions.data()));

  std::array<bool, 3> contains{};
  ASSERT_OK(tensord_client_contains_many(client, names.data(), 3, contains.data()));
  EXPECT_EQ(contains, (std::array{true, true, false}));

  std::array got{value, value, value};
  ASSERT_OK(tensord_client_get_many(client, names.data(), 3, got.data()));
  EXPECT_EQ(got[2], nullptr);
  ASSERT_OK(tensord_client_peek(client, "a", &got[2]));
  for (std::size_t index = 0; index < got.size(); ++index) {
    std::uint64_t revision = 0;
    ASSERT_OK(tensord_value_revision(got.at(index), &revision));
    EXPECT_EQ(revision, revisions.at(index % 2));
    tensord_value_close(got.at(index));
  }

  std::size_t removed = 0;
  ASSERT_OK(tensord_client_remove_many(client, names.data(), 3, &removed));
  EXPECT_EQ(removed, 2);
}

TEST_F(CClient, ABatchWithANullIsRefusedAndClearsItsResults) {
  const std::array<const char*, 2> names{"a", nullptr};
  std::array contains{true, true};
  EXPECT_EQ(tensord_client_contains_many(client, names.data(), 2, contains.data()), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(contains, (std::array{false, false}));
  EXPECT_EQ(tensord_client_get_many(client, names.data(), 1, nullptr), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_client_put_many(client, names.data(), &value, 1, nullptr, nullptr), TENSORD_INVALID_ARGUMENT);
  EXPECT_EQ(tensord_client_get_many(client, nullptr, 0, nullptr), TENSORD_OK);
}

}  // namespace
}  // namespace tensord::test
