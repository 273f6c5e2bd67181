#include <unistd.h>

#include <algorithm>
#include <thread>

#include "capi/fixture.hpp"
#include "capi/from_c.h"
#include "support/expect.hpp"

void c_expect(bool holds, const char* text, const char* file, int line) {
  if (!holds) ADD_FAILURE_AT(file, line) << text << "\nthe last error: " << tensord_last_error();
}

#define EXPECT_CODE(code, words, call) \
  EXPECT_EQ(call, code);               \
  EXPECT_TRUE(contains(tensord_last_error(), words))

namespace tensord::test {
namespace {

constexpr std::int64_t kShape[] = {2, 3};

class CApi : public CClient {
 protected:
  void SetUp() override {
    CClient::SetUp();
    ASSERT_OK(tensord_zeros(kShape, 2, TENSORD_INT32, &tensor));
    ASSERT_OK(tensord_value_from_tensor(tensor, &value));
  }
};

TEST(CApiAlone, WrappedMemoryIsDeletedOnceAndNeverAfterAFailure) { c_wraps_memory(); }
TEST_F(CApi, TensorsHaveFactsAndViews) { c_reads_facts_and_makes_views(client); }
TEST_F(CApi, CopiesHandlesAndGradientsCountAsInCpp) { c_copies_and_owns(client); }
TEST_F(CApi, GuardsExcludeEachOtherAndRaiseTheVersion) { c_guards(client); }
TEST_F(CApi, ABundleKeepsItsOrderAndMetaUnderAName) { c_puts_a_bundle(client); }
TEST_F(CApi, ATicketServesItsNumberOfClaims) { c_shares_tickets(client); }
TEST_F(CApi, MakeRunsUntilItSucceedsAndItsFailuresComeBack) { c_makes_once(client); }
TEST_F(CApi, ALoadReportsProgressAndCanBeCancelled) { c_saves_and_loads(client, (daemon.folder() / "m.npy").c_str()); }

TEST(CApiAlone, EveryConstantHasTheNumberOfItsNameInCpp) {
  const auto expect_named = [](std::string constant, const char* name) {
    std::ranges::transform(constant, constant.begin(), [](char letter) { return std::tolower(letter); });
    EXPECT_EQ(constant, name);
  };
#define CODE(name) expect_named(#name, tensord_code_to_string(TENSORD_##name))
#define DTYPE(name) expect_named(#name, tensord_dtype_to_string(TENSORD_##name))
#define MEMORY(name) expect_named(#name, tensord_memory_to_string(TENSORD_##name))
  CODE(OK), CODE(NOT_FOUND), CODE(OUT_OF_MEMORY), CODE(PERMISSION_DENIED), CODE(TIMEOUT), CODE(INVALID_ARGUMENT);
  CODE(UNAVAILABLE), CODE(CLOSED), CODE(ALREADY_EXISTS), CODE(UNSUPPORTED), CODE(SYSTEM), CODE(CHANGED);
  DTYPE(BOOL), DTYPE(UINT8), DTYPE(UINT16), DTYPE(UINT32), DTYPE(UINT64), DTYPE(INT8), DTYPE(INT16), DTYPE(INT32);
  DTYPE(INT64), DTYPE(FLOAT16), DTYPE(BFLOAT16), DTYPE(FLOAT32), DTYPE(FLOAT64), DTYPE(COMPLEX32), DTYPE(COMPLEX64);
  DTYPE(COMPLEX128), DTYPE(FLOAT8_E3M4), DTYPE(FLOAT8_E4M3), DTYPE(FLOAT8_E4M3B11FNUZ), DTYPE(FLOAT8_E4M3FN);
  DTYPE(FLOAT8_E4M3FNUZ), DTYPE(FLOAT8_E5M2), DTYPE(FLOAT8_E5M2FNUZ), DTYPE(FLOAT8_E8M0FNU), DTYPE(FLOAT6_E2M3FN);
  DTYPE(FLOAT6_E3M2FN), DTYPE(FLOAT4_E2M1FN), DTYPE(FLOAT4_E2M1FN_X2), DTYPE(INT4), DTYPE(UINT4);
  MEMORY(SHM), MEMORY(DMA), MEMORY(CUDA), MEMORY(MEM), MEMORY(AUTO);

  tensord_dtype dtype = 0;
  tensord_memory memory = 0;
  std::uint32_t bits = 0;
  ASSERT_OK(tensord_parse_dtype("bfloat16", &dtype));
  ASSERT_OK(tensord_parse_memory("dma", &memory));
  ASSERT_OK(tensord_bits_of(TENSORD_FLOAT6_E2M3FN, &bits));
  EXPECT_EQ(std::tuple(dtype, memory, bits), std::tuple(+TENSORD_BFLOAT16, +TENSORD_DMA, 6U));
  EXPECT_EQ(tensord_version(), version());
}

TEST_F(CApi, NumbersWithoutANameAreRefusedAndNotCutToAByte) {
  tensord_tensor* result = nullptr;
  for (const std::int32_t number : {-1, 31, 256 + TENSORD_BOOL}) {
    EXPECT_CODE(TENSORD_INVALID_ARGUMENT, "not a dtype", tensord_empty(kShape, 2, number, &result));
    tensord_placement placement = TENSORD_PLACEMENT_INIT;
    placement.memory = number;
    EXPECT_CODE(TENSORD_INVALID_ARGUMENT, "not a memory kind", tensord_tensor_to(tensor, &placement, &result));
    tensord_load_options options = TENSORD_LOAD_OPTIONS_INIT;
    options.if_different = number;
    tensord_value* loaded = nullptr;
    EXPECT_CODE(TENSORD_INVALID_ARGUMENT, "if_different", tensord_client_load(client, "a", "b", &options, &loaded));
    EXPECT_STREQ(tensord_dtype_to_string(number), "unknown");
    EXPECT_STREQ(tensord_memory_to_string(number), "unknown");
  }
}

TEST_F(CApi, NullArgumentsAreErrorsAndResultsAreNullAfterwards) {
  tensord_tensor* result = tensor;
  tensord_value* got = value;
  std::size_t count = 9;
  const auto expect_null = [](tensord_code code, const char* what) {
    EXPECT_CODE(TENSORD_INVALID_ARGUMENT, cat(what, " is null"), code);
  };
  expect_null(tensord_connect(nullptr, nullptr), "the pointer for the result");
  expect_null(tensord_client_empty(nullptr, kShape, 2, TENSORD_INT8, nullptr, &result), "the client");
  EXPECT_EQ(result, nullptr);
  expect_null(tensord_client_get(client, nullptr, nullptr, &got), "the name");
  EXPECT_EQ(got, nullptr);
  expect_null(tensord_tensor_shape(tensor, nullptr, &count), "the first result");
  EXPECT_EQ(count, 0U);
  const std::int64_t* shape = kShape;
  expect_null(tensord_tensor_shape(tensor, &shape, nullptr), "the second result");
  EXPECT_EQ(shape, nullptr);

  expect_null(tensord_empty(nullptr, 2, TENSORD_INT8, &result), "the shape");
  expect_null(tensord_from_data(nullptr, kShape, 2, TENSORD_INT8, &result), "the data pointer");
  expect_null(tensord_from_dlpack(nullptr, &result), "the DLPack tensor");
  expect_null(tensord_tensor_dup(nullptr, &result), "the tensor");
  expect_null(tensord_tensor_make_mut(nullptr), "the tensor");
  expect_null(tensord_tensor_permute(tensor, nullptr, 2, &result), "axes");
  expect_null(tensord_tensor_as_strided(tensor, kShape, nullptr, 2, 0, &result), "strides");
  expect_null(tensord_tensor_copy_from(tensor, nullptr), "the source");
  bool torn = true;
  expect_null(tensord_guard_torn(nullptr, &torn), "the guard");
  EXPECT_FALSE(torn);
  const char* key = nullptr;
  expect_null(tensord_value_from_bundle(nullptr, &tensor, 1, &got), "keys");
  expect_null(tensord_value_from_bundle(&key, nullptr, 1, &got), "tensors");
  expect_null(tensord_value_from_bundle(&key, &tensor, 1, &got), "a key");
  expect_null(tensord_save(value, nullptr), "the path");
  expect_null(tensord_client_put(client, "a", nullptr, nullptr, nullptr), "the value");
  expect_null(tensord_client_get_or_put(client, "a", nullptr, nullptr, nullptr, &got), "the callback");
  expect_null(tensord_client_load(client, "a", nullptr, nullptr, &got), "the path");
  expect_null(tensord_client_claim(client, nullptr, &got), "the ticket");

  tensord_put_options options = TENSORD_PUT_OPTIONS_INIT;
  options.meta_count = 1;
  expect_null(tensord_client_put(client, "a", value, &options, nullptr), "the meta");
  const tensord_meta_entry meta[] = {{"key", nullptr}};
  options.meta = meta;
  expect_null(tensord_client_put(client, "a", value, &options, nullptr), "a value of the meta");

  tensord_client_close(nullptr);
  tensord_tensor_close(nullptr);
  tensord_value_close(nullptr);
  tensord_free(nullptr);
  EXPECT_EQ(tensord_guard_close(nullptr), TENSORD_OK);
}

TEST_F(CApi, OptionsFromAnOlderHeaderGetDefaultsAndFromANewerOneAreRefused) {
  ASSERT_OK(tensord_client_put(client, "name", value, nullptr, nullptr));
  tensord_put_options options = TENSORD_PUT_OPTIONS_INIT;
  options.replace = false;
  EXPECT_CODE(TENSORD_ALREADY_EXISTS, "name", tensord_client_put(client, "name", value, &options, nullptr));
  options.struct_size = offsetof(tensord_put_options, replace);
  ASSERT_OK(tensord_client_put(client, "name", value, &options, nullptr));
  options.struct_size = sizeof options + 8;
  EXPECT_CODE(TENSORD_UNSUPPORTED, "upgrade", tensord_client_put(client, "name", value, &options, nullptr));
  options = {};
  EXPECT_CODE(TENSORD_INVALID_ARGUMENT, "TENSORD_PUT_OPTIONS_INIT",
              tensord_client_put(client, "name", value, &options, nullptr));
}

TEST(CApiAlone, OptionsStartWithTheDefaultsOfCppAndEndWithoutPadding) {
#define ENDS_WITH(type, field) static_assert(offsetof(type, field) + sizeof(decltype(type::field)) == sizeof(type))
  // NOLINTBEGIN(bugprone-sizeof-expression): some last fields are pointers.
  ENDS_WITH(tensord_placement, timeout);
  ENDS_WITH(tensord_connect_options, spin);
  ENDS_WITH(tensord_wrap_options, context);
  ENDS_WITH(tensord_put_options, placement);
  ENDS_WITH(tensord_get_options, newer_than);
  ENDS_WITH(tensord_get_or_put_options, newer_than);
  ENDS_WITH(tensord_load_options, context);
  ENDS_WITH(tensord_share_options, placement);
  // NOLINTEND(bugprone-sizeof-expression)
  EXPECT_EQ((tensord_connect_options TENSORD_CONNECT_OPTIONS_INIT).spin, ConnectOptions().spin.count());
  EXPECT_EQ((tensord_get_or_put_options TENSORD_GET_OR_PUT_OPTIONS_INIT).timeout, GetOrPutOptions().timeout.count());
  EXPECT_EQ((tensord_load_options TENSORD_LOAD_OPTIONS_INIT).timeout, LoadOptions().timeout.count());
  EXPECT_EQ((tensord_share_options TENSORD_SHARE_OPTIONS_INIT).ttl, ShareOptions().ttl.count());
}

TEST_F(CApi, NoExceptionLeavesTheLibrary) {
  const auto after_throwing = [&](std::function<void()> thrower) {
    const auto make = [](void* context, tensord_value**) -> tensord_code {
      (*static_cast<std::function<void()>*>(context))();
      return TENSORD_OK;
    };
    tensord_value* got = nullptr;
    return tensord_client_get_or_put(client, "name", make, &thrower, nullptr, &got);
  };
  EXPECT_CODE(TENSORD_OUT_OF_MEMORY, "out of memory", after_throwing([] { throw std::bad_alloc(); }));
  EXPECT_CODE(TENSORD_SYSTEM, "unknown type", after_throwing([] { throw 1; }));

  std::string long_message;
  while (long_message.size() < 5000) long_message += "é";
  EXPECT_EQ(after_throwing([&] { throw std::logic_error(long_message); }), TENSORD_SYSTEM);
  EXPECT_EQ(tensord_last_error(), long_message.substr(0, 4094));
}

TEST(CApiAlone, TheLastErrorBelongsToItsThreadAndOutlastsASuccess) {
  const TempDir folder;
  const std::string socket = folder / "nobody.sock";
  tensord_connect_options options = TENSORD_CONNECT_OPTIONS_INIT;
  options.socket = socket.c_str();
  tensord_client* client = nullptr;
  EXPECT_EQ(tensord_connect(&options, &client), TENSORD_UNAVAILABLE);
  tensord_dtype dtype = 0;
  std::thread([&] {
    EXPECT_STREQ(tensord_last_error(), "");
    EXPECT_CODE(TENSORD_INVALID_ARGUMENT, "'half'", tensord_parse_dtype("half", &dtype));
  }).join();
  EXPECT_CODE(TENSORD_OK, "nobody.sock", tensord_parse_dtype("int8", &dtype));
}

TEST_F(CApi, AGuardReportsAWriterThatDied) {
  tensord_put_options put = TENSORD_PUT_OPTIONS_INIT;
  put.writable = true;
  ASSERT_OK(tensord_client_put(client, "state", value, &put, nullptr));
  tensord_get_options get = TENSORD_GET_OPTIONS_INIT;
  get.writable = true;
  tensord_value* got = nullptr;
  tensord_tensor* state = nullptr;
  tensord_guard* guard = nullptr;
  ASSERT_OK(tensord_client_get(client, "state", &get, &got));
  ASSERT_OK(tensord_value_tensor(got, &state));
  EXPECT_EQ(Process([&](const Line&) { ASSERT_OK(tensord_tensor_write(state, 60, &guard)); }).wait(), 0);

  bool torn = false;
  ASSERT_OK(tensord_tensor_read(state, 60, &guard));
  ASSERT_OK(tensord_guard_torn(guard, &torn));
  EXPECT_TRUE(torn);
  tensord_guard_close(guard);
  tensord_tensor_close(state);
  tensord_value_close(got);
}

TEST_F(CApi, NamesAreListedWithTheirDetails) {
  const Client cpp = daemon.connect();
  const std::uint64_t revision = cpp.put("a/matrix", zeros({5, 7}, DType::float32), {.writable = true});
  cpp.put("a/pair", Bundle{{"x", zeros({1}, DType::int8)}, {"y", zeros({1}, DType::int8)}});
  cpp.put("b", zeros({}, DType::int8));

  char** names = nullptr;
  std::size_t count = 0;
  ASSERT_OK(tensord_client_names(client, nullptr, &names, &count));
  EXPECT_EQ(std::vector<std::string>(names, names + count), (std::vector<std::string>{"a/matrix", "a/pair", "b"}));
  tensord_free(names);
  ASSERT_OK(tensord_client_names(client, "none", &names, &count));
  EXPECT_EQ(count, 0U);
  tensord_free(names);

  tensord_name_info** list = nullptr;
  ASSERT_OK(tensord_client_list(client, "a/", &list, &count));
  ASSERT_EQ(count, 2U);
  EXPECT_STREQ(list[1]->name, "a/pair");
  EXPECT_EQ(std::tie(list[1]->is_bundle, list[1]->writable, list[1]->tensors, list[1]->dtype),
            std::tuple(true, false, 2U, 0));
  tensord_free(list);

  tensord_name_info* info = nullptr;
  ASSERT_OK(tensord_client_info(client, "a/matrix", &info));
  EXPECT_STREQ(info->pool, "default");
  EXPECT_EQ(std::tie(info->revision, info->nbytes, info->writable, info->dtype, info->owner),
            std::tuple(revision, 140U, true, +TENSORD_FLOAT32, ::geteuid()));
  EXPECT_EQ(Dims(info->shape, info->rank).to_vector(), (std::vector<std::int64_t>{5, 7}));
  tensord_free(info);
  EXPECT_CODE(TENSORD_NOT_FOUND, "'c'", tensord_client_info(client, "c", &info));
  EXPECT_EQ(info, nullptr);
}

TEST_F(CApi, ReportsDescribeTheDaemonItsPoolsAndItsClients) {
  const Client cpp = daemon.connect();
  const Tensor held = cpp.empty({1 << 20}, DType::float32);
  static_cast<void>(cpp.empty({2 << 20}, DType::float32));

  tensord_status* status = nullptr;
  ASSERT_OK(tensord_client_status(client, &status));
  EXPECT_EQ(status->pid, cpp.status().pid);
  EXPECT_EQ(status->version, version());
  EXPECT_EQ(status->socket, daemon.socket());
  tensord_free(status);

  tensord_peer_info** peers = nullptr;
  std::size_t count = 0;
  ASSERT_OK(tensord_client_clients(client, nullptr, &peers, &count));
  ASSERT_EQ(count, 1U);
  EXPECT_STREQ(peers[0]->command, "capi_test");
  EXPECT_EQ(std::tie(peers[0]->pid, peers[0]->buffers, peers[0]->held_bytes, peers[0]->cached_bytes),
            std::tuple(::getpid(), 1U, 4U << 20, 8U << 20));
  tensord_free(peers);

  tensord_pool_info** pools = nullptr;
  ASSERT_OK(tensord_client_pools(client, &pools, &count));
  ASSERT_EQ(count, 1U);
  const tensord_pool_info& pool = *pools[0];
  EXPECT_STREQ(pool.name, "default");
  EXPECT_EQ(
      std::tie(pool.memory, pool.capacity_bytes, pool.reserved_bytes, pool.used_bytes, pool.pooled_bytes, pool.misses),
      std::tuple(+TENSORD_SHM, 1U << 30, 12U << 20, 4U << 20, 8U << 20, 2U));
  tensord_free(pools);

  std::uint64_t bytes = 0;
  ASSERT_OK(tensord_client_trim(client, nullptr, &bytes));
  EXPECT_EQ(bytes, 8U << 20);
}

}  // namespace
}  // namespace tensord::test
