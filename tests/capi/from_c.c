#include "capi/from_c.h"

#include <string.h>

#define EXPECT(condition) c_expect(condition, #condition, __FILE__, __LINE__)
#define OK(call) EXPECT((call) == TENSORD_OK)
#define FAILS(code, words, call) EXPECT((call) == (code) && strstr(tensord_last_error(), words) != NULL)
/* Expects `function(handle, &fact)` to give this. */
#define FACT(type, function, handle, expected)                           \
  do {                                                                   \
    type fact;                                                           \
    EXPECT(function(handle, &fact) == TENSORD_OK && fact == (expected)); \
  } while (0)
#define TEXT(function, handle, expected)                                          \
  do {                                                                            \
    char* text;                                                                   \
    EXPECT(function(handle, &text) == TENSORD_OK && strcmp(text, expected) == 0); \
    tensord_free(text);                                                           \
  } while (0)

static const int64_t shape[] = {2, 3};
static const int32_t numbers[] = {1, 2, 3, 4, 5, 6};

/* Whether the tensor's elements print as `elements`. It closes the tensor. */
static bool was(tensord_tensor* tensor, const char* elements) {
  const size_t start = strlen("Tensor(");
  char* text;
  const bool same =
      tensord_tensor_to_string(tensor, &text) == TENSORD_OK && strncmp(text + start, elements, strlen(elements)) == 0;
  tensord_free(text);
  tensord_tensor_close(tensor);
  return same;
}

/* The same for a value. */
static bool held(tensord_value* value, const char* elements) {
  tensord_tensor* tensor;
  OK(tensord_value_tensor(value, &tensor));
  tensord_value_close(value);
  return was(tensor, elements);
}

static tensord_tensor* matrix_in(const tensord_client* client) {
  tensord_tensor* tensor;
  OK(tensord_client_from_data(client, numbers, shape, 2, TENSORD_INT32, NULL, &tensor));
  return tensor;
}

static tensord_value* value_in(const tensord_client* client) {
  tensord_tensor* tensor = matrix_in(client);
  tensord_value* value;
  OK(tensord_value_from_tensor(tensor, &value));
  tensord_tensor_close(tensor);
  return value;
}

static void count_call(void* calls) { ++*(int*)calls; }

void c_wraps_memory(void) {
  int32_t data[] = {1, 2, 3, 4, 5, 6};
  const int64_t column_major[] = {4, 8};
  int deletions = 0;
  tensord_wrap_options options = TENSORD_WRAP_OPTIONS_INIT;
  options.strides = column_major;
  options.writable = false;
  options.deleter = count_call;
  options.context = &deletions;

  tensord_tensor *tensor, *imported;
  FAILS(TENSORD_INVALID_ARGUMENT, "null", tensord_wrap(data, shape, 2, TENSORD_INT32, &options, NULL));
  FAILS(TENSORD_INVALID_ARGUMENT, "null", tensord_wrap(NULL, shape, 2, TENSORD_INT32, &options, &tensor));
  OK(tensord_wrap(data, shape, 2, TENSORD_INT32, &options, &tensor));
  FACT(bool, tensord_tensor_is_external, tensor, true);
  FACT(bool, tensord_tensor_writable, tensor, false);

  struct DLManagedTensorVersioned* managed;
  OK(tensord_tensor_to_dlpack(tensor, &managed));
  tensord_tensor_close(tensor);
  OK(tensord_from_dlpack(managed, &imported));
  FACT(const void*, tensord_tensor_data, imported, data);
  EXPECT(deletions == 0);
  EXPECT(was(imported, "[[1, 3, 5], [2, 4, 6]]"));
  EXPECT(deletions == 1);

  OK(tensord_from_data(data, NULL, 0, TENSORD_INT32, &tensor));
  data[0] = 9;
  EXPECT(was(tensor, "1, shape=[]"));
  OK(tensord_zeros(shape, 1, TENSORD_INT8, &tensor));
  EXPECT(was(tensor, "[0, 0]"));
  OK(tensord_empty(shape, 2, TENSORD_INT4, &tensor));
  FACT(uint64_t, tensord_tensor_nbytes, tensor, 3);
  FACT(tensord_memory, tensord_tensor_memory, tensor, TENSORD_MEM);
  tensord_tensor_close(tensor);
}

void c_reads_facts_and_makes_views(const tensord_client* client) {
  tensord_tensor *matrix = matrix_in(client), *view;
  const int64_t* dims;
  size_t rank;
  OK(tensord_tensor_shape(matrix, &dims, &rank));
  EXPECT(rank == 2 && dims[0] == 2 && dims[1] == 3);
  OK(tensord_tensor_strides(matrix, &dims, &rank));
  EXPECT(rank == 2 && dims[0] == 12 && dims[1] == 4);
  FACT(tensord_dtype, tensord_tensor_dtype, matrix, TENSORD_INT32);
  FACT(tensord_memory, tensord_tensor_memory, matrix, TENSORD_SHM);
  FACT(uint64_t, tensord_tensor_size, matrix, 6);
  FACT(uint64_t, tensord_tensor_nbytes, matrix, 24);
  FACT(uint64_t, tensord_tensor_shm_offset, matrix, 0);
  FACT(bool, tensord_tensor_is_contiguous, matrix, true);
  FACT(bool, tensord_tensor_is_external, matrix, false);
  TEXT(tensord_tensor_device, matrix, "cpu");
  TEXT(tensord_tensor_pool, matrix, "default");
  TEXT(tensord_tensor_shm_name, matrix, "");

  const int64_t flat[] = {-1}, swapped[] = {1, 0}, diagonal[] = {16};
  OK(tensord_tensor_view(matrix, flat, 1, &view));
  EXPECT(was(view, "[1, 2, 3, 4, 5, 6]"));
  OK(tensord_tensor_slice(matrix, 1, TENSORD_NO_BOUND, TENSORD_NO_BOUND, -1, &view));
  FACT(uint64_t, tensord_tensor_offset, view, 8);
  FACT(bool, tensord_tensor_is_contiguous, view, false);
  EXPECT(was(view, "[[3, 2, 1], [6, 5, 4]]"));
  OK(tensord_tensor_slice(matrix, 1, 1, 2, 1, &view));
  EXPECT(was(view, "[[2], [5]]"));
  OK(tensord_tensor_select(matrix, 0, -1, &view));
  EXPECT(was(view, "[4, 5, 6]"));
  OK(tensord_tensor_permute(matrix, swapped, 2, &view));
  EXPECT(was(view, "[[1, 4], [2, 5], [3, 6]]"));
  OK(tensord_tensor_as_strided(matrix, shape, diagonal, 1, 4, &view));
  EXPECT(was(view, "[2, 6]"));
  FAILS(TENSORD_INVALID_ARGUMENT, "outside", tensord_tensor_as_strided(matrix, shape, diagonal, 1, -4, &view));
  EXPECT(view == NULL);
  tensord_tensor_close(matrix);
}

void c_copies_and_owns(const tensord_client* client) {
  tensord_tensor *matrix = matrix_in(client), *other, *zeros;
  tensord_placement heap = TENSORD_PLACEMENT_INIT;
  heap.memory = TENSORD_MEM;
  OK(tensord_tensor_to(matrix, &heap, &other));
  FACT(tensord_memory, tensord_tensor_memory, other, TENSORD_MEM);
  OK(tensord_client_zeros(client, shape, 2, TENSORD_INT32, NULL, &zeros));
  OK(tensord_tensor_copy_from(other, zeros));
  EXPECT(was(other, "[[0, 0, 0], [0, 0, 0]]"));
  OK(tensord_tensor_clone(matrix, NULL, &other));
  FACT(bool, tensord_tensor_can_mut, matrix, true);
  EXPECT(was(other, "[[1, 2, 3], [4, 5, 6]]"));
  OK(tensord_client_tensor(client, matrix, &heap, &other));
  EXPECT(was(other, "[[1, 2, 3], [4, 5, 6]], shape=[2, 3], dtype=int32, memory=mem"));

  OK(tensord_tensor_dup(matrix, &other));
  FACT(uint64_t, tensord_tensor_ref_count, matrix, 2);
  FACT(bool, tensord_tensor_can_mut, matrix, false);
  OK(tensord_tensor_make_mut(other));
  FACT(uint64_t, tensord_tensor_ref_count, matrix, 1);
  EXPECT(was(other, "[[1, 2, 3], [4, 5, 6]]"));

  FACT(tensord_tensor*, tensord_tensor_grad, matrix, NULL);
  OK(tensord_tensor_set_grad(matrix, zeros));
  tensord_tensor_close(zeros);
  OK(tensord_tensor_grad(matrix, &other));
  EXPECT(was(other, "[[0, 0, 0], [0, 0, 0]]"));
  OK(tensord_tensor_set_grad(matrix, NULL));
  FACT(tensord_tensor*, tensord_tensor_grad, matrix, NULL);
  tensord_tensor_close(matrix);
}

void c_guards(const tensord_client* client) {
  tensord_tensor* matrix = matrix_in(client);
  tensord_guard *guard, *second;
  void* data;
  OK(tensord_tensor_write(matrix, TENSORD_FOREVER, &guard));
  FAILS(TENSORD_TIMEOUT, "to read", tensord_tensor_read(matrix, 0, &second));
  FACT(bool, tensord_guard_torn, guard, false);
  OK(tensord_guard_mutable_data(guard, &data));
  FACT(void*, tensord_tensor_mutable_data, matrix, data);
  *(int32_t*)data = 7;
  OK(tensord_guard_close(guard));
  FACT(uint64_t, tensord_tensor_version, matrix, 1);
  OK(tensord_tensor_increment_version(matrix, NULL));
  FACT(uint64_t, tensord_tensor_increment_version, matrix, 3);

  OK(tensord_tensor_read(matrix, 0, &guard));
  FAILS(TENSORD_TIMEOUT, "to write", tensord_tensor_write(matrix, 0, &second));
  FACT(const void*, tensord_guard_data, guard, data);
  FAILS(TENSORD_PERMISSION_DENIED, "read guard", tensord_guard_mutable_data(guard, &data));
  EXPECT(was(matrix, "[[7, 2, 3], [4, 5, 6]]"));
  OK(tensord_guard_close(guard));
}

void c_puts_a_bundle(const tensord_client* client) {
  const char* keys[] = {"weight", "bias"};
  tensord_tensor *tensors[2], *tensor;
  tensors[0] = matrix_in(client);
  OK(tensord_zeros(shape, 1, TENSORD_INT8, &tensors[1]));
  tensord_value* value;
  OK(tensord_value_from_bundle(keys, tensors, 2, &value));

  const tensord_meta_entry meta[] = {{"step", "7"}, {"by", "c"}};
  tensord_put_options options = TENSORD_PUT_OPTIONS_INIT;
  options.meta = meta;
  options.meta_count = 2;
  options.replace = false;
  uint64_t revision;
  OK(tensord_client_put(client, "layer", value, &options, &revision));
  FAILS(TENSORD_ALREADY_EXISTS, "layer", tensord_client_put(client, "layer", value, &options, NULL));
  FACT(bool, tensord_tensor_writable, tensors[0], false);
  tensord_value_close(value);
  tensord_tensor_close(tensors[1]);

  tensord_get_options newer = TENSORD_GET_OPTIONS_INIT;
  newer.newer_than = revision;
  newer.timeout = 0.001;
  FAILS(TENSORD_TIMEOUT, "layer", tensord_client_get(client, "layer", &newer, &value));
  OK(tensord_client_get(client, "layer", NULL, &value));
  FACT(uint64_t, tensord_value_revision, value, revision);
  FACT(bool, tensord_value_is_bundle, value, true);
  FACT(size_t, tensord_bundle_size, value, 2);
  FACT(uint64_t, tensord_bundle_nbytes, value, 26);
  const tensord_meta_entry* got;
  size_t count;
  OK(tensord_value_meta(value, &got, &count));
  EXPECT(count == 2 && strcmp(got[0].key, "by") == 0 && strcmp(got[1].value, "7") == 0);

  const char* key;
  bool found;
  EXPECT(tensord_bundle_at(value, 1, &key, &tensor) == TENSORD_OK && strcmp(key, "bias") == 0);
  EXPECT(was(tensor, "[0, 0]"));
  FAILS(TENSORD_INVALID_ARGUMENT, "outside a bundle of size 2", tensord_bundle_at(value, 2, &key, &tensor));
  EXPECT(key == NULL && tensor == NULL);
  EXPECT(tensord_bundle_contains(value, "weight", &found) == TENSORD_OK && found);
  FAILS(TENSORD_NOT_FOUND, "'gain'", tensord_bundle_get(value, "gain", &tensor));
  FAILS(TENSORD_INVALID_ARGUMENT, "tensord_bundle_get", tensord_value_tensor(value, &tensor));
  OK(tensord_bundle_get(value, "weight", &tensor));
  tensord_value_close(value);
  EXPECT(was(tensor, "[[1, 2, 3], [4, 5, 6]]"));

  EXPECT(tensord_client_contains(client, "layer", &found) == TENSORD_OK && found);
  EXPECT(tensord_tensor_reclaim(tensors[0], 0.001) == TENSORD_TIMEOUT);
  OK(tensord_client_remove(client, "layer"));
  EXPECT(tensord_client_contains(client, "layer", &found) == TENSORD_OK && !found);
  OK(tensord_tensor_reclaim(tensors[0], 60));
  FACT(bool, tensord_tensor_writable, tensors[0], true);
  tensord_tensor_close(tensors[0]);
}

void c_shares_tickets(const tensord_client* client) {
  tensord_tensor* matrix = matrix_in(client);
  tensord_value* value = value_in(client);
  tensord_share_options twice = TENSORD_SHARE_OPTIONS_INIT;
  twice.claims = 2;
  char* tickets[2];
  OK(tensord_tensor_share(matrix, NULL, &tickets[0]));
  OK(tensord_client_share(client, value, &twice, &tickets[1]));
  tensord_tensor_close(matrix);
  tensord_value_close(value);

  for (int ticket = 0; ticket < 2; ++ticket) {
    for (int claim = 0; claim <= ticket; ++claim) {
      OK(tensord_client_claim(client, tickets[ticket], &value));
      EXPECT(held(value, "[[1, 2, 3], [4, 5, 6]]"));
    }
    FAILS(TENSORD_NOT_FOUND, "ticket", tensord_client_claim(client, tickets[ticket], &value));
    tensord_free(tickets[ticket]);
  }
}

struct maker {
  const tensord_client* client;
  int calls;
};

/* It fails in three ways before it succeeds. */
static tensord_code make(void* context, tensord_value** made) {
  struct maker* maker = context;
  ++maker->calls;
  if (maker->calls == 1) return tensord_client_get(maker->client, "ingredient", NULL, made);
  if (maker->calls == 2) return TENSORD_OK;
  *made = value_in(maker->client);
  return maker->calls == 3 ? -5 : TENSORD_OK;
}

void c_makes_once(const tensord_client* client) {
  struct maker maker = {client, 0};
  const tensord_get_or_put_options options = TENSORD_GET_OR_PUT_OPTIONS_INIT;
  tensord_value* value;
  FAILS(TENSORD_NOT_FOUND, "'ingredient'", tensord_client_get_or_put(client, "made", make, &maker, NULL, &value));
  FAILS(TENSORD_INVALID_ARGUMENT, "made is null",
        tensord_client_get_or_put(client, "made", make, &maker, NULL, &value));
  EXPECT(tensord_client_get_or_put(client, "made", make, &maker, NULL, &value) == -5);
  EXPECT(strcmp(tensord_last_error(), "the callback make returned -5 (unknown)") == 0);
  for (int round = 0; round < 2; ++round) {
    OK(tensord_client_get_or_put(client, "made", make, &maker, &options, &value));
    EXPECT(held(value, "[[1, 2, 3], [4, 5, 6]]"));
  }
  EXPECT(maker.calls == 4);
}

static tensord_code note_progress(void* bytes, uint64_t done, uint64_t total) {
  if (bytes == NULL) return TENSORD_CLOSED;
  if (done == total) *(uint64_t*)bytes = done;
  return TENSORD_OK;
}

void c_saves_and_loads(const tensord_client* client, const char* path) {
  tensord_value* value = value_in(client);
  OK(tensord_save(value, path));
  OK(tensord_client_put(client, "file", value, NULL, NULL));
  tensord_value_close(value);

  uint64_t bytes = 0;
  tensord_load_options options = TENSORD_LOAD_OPTIONS_INIT;
  FAILS(TENSORD_ALREADY_EXISTS, "if_different", tensord_client_load(client, "file", path, &options, &value));
  options.if_different = TENSORD_IF_DIFFERENT_REPLACE;
  options.progress = note_progress;
  FAILS(TENSORD_CLOSED, "callback progress", tensord_client_load(client, "file", path, &options, &value));
  options.context = &bytes;
  OK(tensord_client_load(client, "file", path, &options, &value));
  EXPECT(bytes == 24);
  EXPECT(held(value, "[[1, 2, 3], [4, 5, 6]]"));

  FAILS(TENSORD_INVALID_ARGUMENT, "int8", tensord_client_load_as(client, "half", path, TENSORD_INT8, NULL, &value));
  /* Integers stay as they are. */
  OK(tensord_client_load_as(client, "half", path, TENSORD_FLOAT16, NULL, &value));
  EXPECT(held(value, "[[1, 2, 3], [4, 5, 6]]"));
}
