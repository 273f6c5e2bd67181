// Tensors that need no daemon: wrapped memory, DLPack, and how elements are printed.

#include <complex>

#include "support/tensors.hpp"
#include "tensors/dlpack_abi.hpp"

namespace tensord::test {
namespace {

TEST(Wrap, CallsTheDeleterOnceWhenTheLastViewOrGuardGoes) {
  Ints data{1, 2, 3};
  int deleted = 0;
  Tensor view = wrap(&data[2], {3}, DType::int32, {.strides = {-4}, .deleter = [&] { ++deleted; }}).slice(0, 1, {});
  EXPECT_EQ(to_string(view), "Tensor([2, 1], shape=[2], dtype=int32, memory=mem, external)");
  EXPECT_FALSE(view.clone().is_external());
  WriteGuard guard = view.write();
  view.close();
  *guard.data<int>() = 7;
  EXPECT_EQ(deleted, 0);
  guard.close();
  EXPECT_EQ(deleted, 1);
  EXPECT_EQ(data, (Ints{1, 7, 3}));
}

TEST(Wrap, ConstMemoryIsReadOnly) {
  const Ints data{1, 2};
  Tensor tensor = wrap(data.data(), {2}, DType::int32);
  EXPECT_ERROR(permission_denied, "read-only", tensor.write());
  EXPECT_ERROR(permission_denied, "read-only", tensor.reclaim());
  EXPECT_FALSE(from_dlpack(tensor.to_dlpack()).writable());
  count_up(tensor.make_mut(), 7);
  EXPECT_EQ(data, (Ints{1, 2}));
}

TEST(Wrap, BadArgumentsLeaveTheMemoryTheCallers) {
  Ints data(4);
  const auto deleter = [] { ADD_FAILURE() << "the deleter ran"; };
  EXPECT_ERROR(invalid_argument, "null", wrap(static_cast<void*>(nullptr), {1}, DType::int32, {.deleter = deleter}));
  EXPECT_ERROR(invalid_argument, "do not match", wrap(data.data(), {2, 2}, DType::int32, {{4}, true, deleter}));
  EXPECT_ERROR(invalid_argument, "overflow", wrap(data.data(), {4}, DType::int32, {{INT64_MIN}, true, deleter}));
  EXPECT_ERROR(invalid_argument, "not aligned",
               wrap(reinterpret_cast<char*>(data.data()) + 1, {1}, DType::int32).data<int>());
}

TEST(Heap, LongChainOfGradientsIsFreedWithoutRecursion) {
  bool deleted = false;
  int last = 0;
  Tensor head = empty({}, DType::int32);
  Tensor link = head;
  for (int count = 0; count < 100000; ++count) {
    link.set_grad(empty({}, DType::int32));
    link = link.grad();
  }
  link.set_grad(wrap(&last, {}, DType::int32, {.deleter = [&] { deleted = true; }}));
  link.close();
  EXPECT_FALSE(deleted);
  head.close();
  EXPECT_TRUE(deleted);
}

TEST(DLPack, ImportHonoursTheByteOffsetAndRefusesWhatItCannotHold) {
  Ints data{1, 2, 3};
  std::int64_t shape = 2;
  int deleted = 0;
  const DLManagedTensorVersioned good{
      .version = {1, 0},
      .manager_ctx = &deleted,
      .deleter = [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->manager_ctx); },
      .dl_tensor = {data.data(), {1, 0}, 1, {0, 32, 1}, &shape, nullptr, 4}};
  DLManagedTensorVersioned managed = good;
  managed.version.major = 2;
  EXPECT_ERROR(unsupported, "version 2", from_dlpack(&managed));
  (managed = good).dl_tensor.device.device_type = 7;
  EXPECT_ERROR(unsupported, "device type 7", from_dlpack(&managed));
  (managed = good).dl_tensor.dtype.lanes = 4;
  EXPECT_ERROR(unsupported, "4 lanes", from_dlpack(&managed));
  (managed = good).dl_tensor.ndim = -1;
  EXPECT_ERROR(invalid_argument, "dimensions", from_dlpack(&managed));
  EXPECT_EQ(deleted, 0);
  EXPECT_EQ(ints(from_dlpack(&(managed = good))), (Ints{2, 3}));
  EXPECT_EQ(deleted, 1);
}

TEST(DLPack, EveryDtypeHasTheSpecificationsCodeAndComesBack) {
  std::string types;
  for (int number = 1; number <= static_cast<int>(DType::uint4); ++number) {
    DLManagedTensorVersioned* managed = zeros({2, 4}, static_cast<DType>(number)).to_dlpack();
    const DLDataType type = managed->dl_tensor.dtype;
    const Tensor back = from_dlpack(managed);
    EXPECT_EQ(back.dtype(), static_cast<DType>(number));
    types += cat(" ", to_string(back.dtype()), "=", type.code, "/", type.bits, "/", type.lanes);
  }
  for (const char* known : {" bool=6/8/1", " uint16=1/16/1", " int64=0/64/1", " float16=2/16/1", " bfloat16=4/16/1",
                            " complex64=5/64/1", " float8_e3m4=7/8/1", " float8_e4m3fn=10/8/1", " float8_e5m2=12/8/1",
                            " float8_e8m0fnu=14/8/1", " float6_e3m2fn=16/6/1", " float4_e2m1fn_x2=17/4/2"}) {
    EXPECT_TRUE(contains(types, known));
  }
}

template <class T>
std::string printed(DType dtype, const std::vector<T>& data, std::int64_t count = 0) {
  const std::string text = to_string(wrap(data.data(), {count != 0 ? count : std::ssize(data)}, dtype));
  return text.substr(8, text.find(']') - 8);
}

// One, the largest, the smallest above zero, and the special values, as each format's specification has them.
TEST(Printing, NarrowFloatsHaveTheirKnownValues) {
  using Bytes = std::vector<std::uint8_t>;
  using Halves = std::vector<std::uint16_t>;
  EXPECT_EQ(printed(DType::float16, Halves{0x3c00, 0x7bff, 1, 0xfc00, 0x7e00}), "1, 65504, 5.96046e-08, -inf, nan");
  EXPECT_EQ(printed(DType::bfloat16, Halves{0x3f80, 0x7f7f, 0xc049, 0x7f80}), "1, 3.38953e+38, -3.14062, inf");
  EXPECT_EQ(printed(DType::float8_e3m4, Bytes{0x30, 0x6f, 1, 0x70}), "1, 15.5, 0.015625, inf");
  EXPECT_EQ(printed(DType::float8_e4m3, Bytes{0x38, 0x77, 1, 0x78}), "1, 240, 0.00195312, inf");
  EXPECT_EQ(printed(DType::float8_e4m3fn, Bytes{0x38, 0x7e, 1, 0x7f, 0x80}), "1, 448, 0.00195312, nan, -0");
  EXPECT_EQ(printed(DType::float8_e4m3fnuz, Bytes{0x40, 0x7f, 1, 0x80}), "1, 240, 0.000976562, nan");
  EXPECT_EQ(printed(DType::float8_e4m3b11fnuz, Bytes{0x58, 0x7f, 1, 0x80}), "1, 30, 0.00012207, nan");
  EXPECT_EQ(printed(DType::float8_e5m2, Bytes{0x3c, 0x7b, 1, 0xfc}), "1, 57344, 1.52588e-05, -inf");
  EXPECT_EQ(printed(DType::float8_e5m2fnuz, Bytes{0x40, 0x7f, 1, 0x80}), "1, 57344, 7.62939e-06, nan");
  EXPECT_EQ(printed(DType::float8_e8m0fnu, Bytes{127, 254, 0, 255}), "1, 1.70141e+38, 5.87747e-39, nan");
  EXPECT_EQ(printed(DType::float6_e2m3fn, Bytes{0xc8, 0x17, 0xfc}, 4), "1, 7.5, 0.125, -7.5");
  EXPECT_EQ(printed(DType::float6_e3m2fn, Bytes{0xcc, 0x17, 0xfc}, 4), "1, 28, 0.0625, -28");
  EXPECT_EQ(printed(DType::float4_e2m1fn, Bytes{0x72, 0xf1}, 4), "1, 6, 0.5, -6");
  EXPECT_EQ(printed(DType::float4_e2m1fn_x2, Bytes{0x72}), "(1, 6)");
}

TEST(Printing, OtherDtypesReadAsTheyAreWritten) {
  EXPECT_EQ(printed(DType::bool_, std::vector<char>{0, 1}), "false, true");
  EXPECT_EQ(printed(DType::int8, std::vector<std::int8_t>{-128, 65}), "-128, 65");
  EXPECT_EQ(printed(DType::uint64, std::vector{UINT64_MAX}), "18446744073709551615");
  EXPECT_EQ(printed(DType::int4, std::vector<std::uint8_t>{0x78, 0x0f}, 3), "-8, 7, -1");
  EXPECT_EQ(printed(DType::complex64, std::vector<std::complex<float>>{{1.5, -2}, {0, 1}}), "1.5-2j, 0+1j");
  EXPECT_EQ(to_string(Tensor()), "Tensor(closed)");
}

}  // namespace
}  // namespace tensord::test
