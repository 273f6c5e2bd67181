// A journal can hold records that no broker made. Its reader reports those for which the state throws out_of_range.

#include "broker/state/state.hpp"

#include <gtest/gtest.h>

namespace tensord::test {
namespace {

using namespace broker;

State with_one_buffer() {
  State state(1);
  for (const Record& record : std::vector<Record>{ClientAdded{1, {}, "first", 1}, SegmentAdded{2, 0, 4096},
                                                  BufferAdded{3, 2, 256, 256, 256, 0, 0}, HoldAdded{1, 0, {3}}}) {
    state.apply(record);
  }
  return state;
}

TEST(State, RefusesANumberThatIsTakenOrBeyondEveryTable) {
  for (const std::uint32_t token : {0U, 1U, UINT32_MAX}) {
    EXPECT_THROW(with_one_buffer().apply(ClientAdded{4, {}, "second", token}), std::out_of_range) << token;
  }
  for (const std::uint32_t cell : {0U, Slots::kMost}) {
    EXPECT_THROW(with_one_buffer().apply(BufferAdded{4, 2, 0, 256, 256, 0, cell}), std::out_of_range) << cell;
  }
  EXPECT_THROW(with_one_buffer().apply(HoldAdded{1, shared::kSlots, {3}}), std::out_of_range);
}

TEST(State, TakesABufferOnlyWhereItsSegmentIsFree) {
  const auto add = [](std::uint64_t offset, std::uint64_t size) {
    with_one_buffer().apply(BufferAdded{4, 2, offset, size, size, 0, 1});
  };
  EXPECT_NO_THROW(add(0, 256));
  EXPECT_NO_THROW(add(512, 3584));
  EXPECT_THROW(add(0, 257), std::out_of_range);
  EXPECT_THROW(add(256, 256), std::out_of_range);
  EXPECT_THROW(add(512, 3585), std::out_of_range);
  EXPECT_THROW(add(UINT64_MAX, 2), std::out_of_range);

  State without_gaps = with_one_buffer();
  without_gaps.apply(SegmentTainted{2});
  EXPECT_THROW(without_gaps.apply(BufferAdded{4, 2, 0, 256, 256, 0, 1}), std::out_of_range);
}

}  // namespace
}  // namespace tensord::test
