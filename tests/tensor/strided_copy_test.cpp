#include "tensor/strided_copy.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <functional>

#include "base/mapped_file.hpp"
#include "tensor/naive.hpp"
#include "tensor/transpose.hpp"
#include "tensor/views.hpp"

namespace tensord::test {
namespace {

const std::vector<DType> kOneOfEachSize{DType::uint8, DType::float16, DType::float32, DType::int64, DType::complex128};

std::vector<InstructionSet> sets_of_this_processor() {
  std::vector<InstructionSet> sets{InstructionSet::baseline};
  if (best_instruction_set() >= InstructionSet::avx2) sets.push_back(InstructionSet::avx2);
  return sets;
}

// Random bytes between two pages that fault, so that even a read beyond either end shows.
class FencedBytes {
 public:
  FencedBytes(std::uint64_t size, unsigned seed)
      : size_(round_up(size, page_size())), mapping_(MappedFile::zeros(size_ + 2 * page_size())) {
    EXPECT_EQ(::mprotect(mapping_.data(), page_size(), PROT_NONE), 0);
    EXPECT_EQ(::mprotect(end(), page_size(), PROT_NONE), 0);
    std::uint64_t state = seed;
    for (auto *word = reinterpret_cast<std::uint64_t*>(begin()), *last = word + size_ / 8; word != last; ++word) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      *word = state ^ state >> 32;
    }
  }
  [[nodiscard]] std::byte* begin() const { return mapping_.data() + page_size(); }
  [[nodiscard]] std::byte* end() const { return begin() + size_; }

 private:
  std::uint64_t size_;
  MappedFile mapping_;
};

void copy_plainly(std::byte* to, const Layout& to_layout, const std::byte* from, const Layout& from_layout,
                  std::size_t axis = 0) {
  const std::int64_t extent = to_layout.shape()[axis];
  const std::int64_t to_stride = to_layout.strides()[axis];
  const std::int64_t from_stride = from_layout.strides()[axis];
  const std::int64_t size = to_layout.item_size();
  const bool is_last = axis + 1 == to_layout.rank();
  for (std::int64_t at = 0; at < extent; ++at) {
    if (is_last) {
      std::memcpy(to + at * to_stride, from + at * from_stride, size);
    } else {
      copy_plainly(to + at * to_stride, to_layout, from + at * from_stride, from_layout, axis + 1);
    }
  }
}

// The source touches the fence before it or the one after it. All of the destination's buffer is compared, so that a
// stray write shows too.
testing::AssertionResult copies_like_a_plain_loop(const Layout& to, const Layout& view, bool at_the_end) {
  const FencedBytes source(view.extent().size(), 1);
  const std::uint64_t slack = source.end() - source.begin() - view.extent().size();
  const Layout from = view.at_offset(view.offset() - view.extent().begin + (at_the_end ? slack : 0));
  const FencedBytes before(to.extent().end, 2);
  std::string expected(reinterpret_cast<const char*>(before.begin()), before.end() - before.begin());
  copy_plainly(reinterpret_cast<std::byte*>(expected.data()) + to.offset(), to, source.begin() + from.offset(), from);
  for (const InstructionSet set : sets_of_this_processor()) {
    std::string found(reinterpret_cast<const char*>(before.begin()), expected.size());
    StridedCopy(to, from, set).run(reinterpret_cast<std::byte*>(found.data()), source.begin());
    if (found != expected)
      return testing::AssertionFailure() << "to " << to << " from " << from << " with set " << static_cast<int>(set);
  }
  return testing::AssertionSuccess();
}

// A view of a larger block whose axes lie in any order. Each may be cropped, stepped, reversed or repeated.
Layout view_of_a_block(Random& random, DType dtype, const Ints& shape, bool may_repeat) {
  Ints strides(shape.size());
  std::int64_t span = bits_of(dtype) / 8;
  for (const std::int64_t axis : random.order(shape.size())) {
    if (may_repeat && random.one_in(12)) continue;
    if (random.one_in(10)) span *= random.between(2, 4);
    if (random.one_in(30)) span += random.between(1, 3);
    strides[axis] = random.one_in(5) ? -span : span;
    span *= shape[axis] + (random.one_in(4) ? random.between(1, 3) : 0);
  }
  const Layout lowest = Layout::from_lowest_byte(dtype, shape, strides);
  return lowest.at_offset(lowest.offset() + random.between(0, 70));
}

void check_random_views(int rounds, const std::function<Ints(Random&)>& make_shape) {
  Random random;
  for (int round = 0; round < rounds; ++round) {
    const DType dtype = random.pick(kOneOfEachSize);
    const Ints extents = make_shape(random);
    Ints shape;
    for (const std::int64_t axis : random.order(extents.size())) shape.push_back(extents[axis]);
    const Layout from = view_of_a_block(random, dtype, shape, true);
    const Layout to = random.one_in(3) ? view_of_a_block(random, dtype, shape, false)
                                       : Layout(dtype, shape).at_offset(random.between(0, 70));
    ASSERT_TRUE(copies_like_a_plain_loop(to, from, random.one_in(2)));
  }
}

TEST(StridedCopy, RandomViewsOfImagesAgreeWithAPlainLoop) {
  check_random_views(1500, [](Random& random) {
    const std::int64_t width = random.between(15, 130);
    const std::int64_t channels = random.between(1, 5);
    return Ints{channels, width, 2100 / width / channels + random.between(1, 3)};
  });
}

TEST(StridedCopy, RandomViewsOfMatricesAgreeWithAPlainLoop) {
  check_random_views(600, [](Random& random) {
    return Ints{random.between(1, 70), random.between(1, random.one_in(6) ? 600 : 70), random.one_in(4) ? 2 : 1};
  });
}

TEST(StridedCopy, ChannelsMoveEitherWayInEitherOrderAndMirrored) {
  for (const DType dtype : kOneOfEachSize) {
    for (const std::int64_t channels : {2, 3, 4}) {
      const Layout hwc(dtype, {23, 91, channels});
      const Layout planes = permute(Layout(dtype, {channels, 23, 91}), {1, 2, 0});
      const Layout with_alpha = slice(Layout(dtype, {23, 91, channels + 1}), 2, 0, channels, 1);
      for (const Layout& from : {hwc, planes, with_alpha}) {
        for (const Layout& view : {from, slice(from, 2, {}, {}, -1), slice(from, 1, {}, {}, -1)}) {
          ASSERT_TRUE(copies_like_a_plain_loop(hwc, view, true));
          ASSERT_TRUE(copies_like_a_plain_loop(planes, view, false));
        }
      }
    }
  }
}

// Or the tests above would pass without having run them.
TEST(StridedCopy, TheVectorKernelsTakeTheUsualPlanes) {
  const InstructionSet set = best_instruction_set();
#if defined(__x86_64__)
  const bool permutes = set >= InstructionSet::avx2;
#else
  const bool permutes = true;
#endif
  for (const std::int64_t size : {1, 2, 4, 8, 16}) {
    EXPECT_TRUE(Transposer::suits({{100, 100 * size, size}, {100, size, 100 * size}, size}));
    EXPECT_EQ(Shuffle::plan({{3, 100 * size, size}, {100, size, 3 * size}, size}, set).has_value(), permutes);
    EXPECT_EQ(Shuffle::plan({{3, size, 100 * size}, {100, 3 * size, size}, size}, set).has_value(), permutes);
  }
}

TEST(StridedCopy, CopiesThatAreSharedAmongThreadsAndStreamedAreExact) {
  const DType wide = DType::complex128;
  const std::vector<Layout> views{
      permute(Layout(wide, {1031, 1021}), {1, 0}),
      slice(Layout(wide, {1031, 1100}), 1, 3, 1024, 1),
      permute(Layout(DType::int64, {838, 841, 3}), {2, 0, 1}),
      permute(Layout(wide, {37, 3, 9473}), {0, 2, 1}),
  };
  for (const Layout& view : views) {
    ASSERT_GE(view.nbytes(), kLeastStreamedBytes);
    for (const std::uint64_t offset : {0, 3})
      EXPECT_TRUE(copies_like_a_plain_loop(Layout(view.dtype(), view.shape()).at_offset(offset), view, true));
  }
}

TEST(StreamBytes, CopiesEverySizeToEveryAlignment) {
  const FencedBytes source(200, 1);
  for (std::size_t offset = 0; offset < 64; ++offset) {
    for (std::size_t size = 0; size < 200; size += 3) {
      std::string found(300, '#');
      stream_bytes(reinterpret_cast<std::byte*>(&found[offset]), source.end() - size, size);
      finish_streaming();
      ASSERT_EQ(found, std::string(300, '#').replace(offset, size, reinterpret_cast<char*>(source.end() - size), size));
    }
  }
}

}  // namespace
}  // namespace tensord::test
