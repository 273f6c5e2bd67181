/* The C client of tensord, for C99 and later and for C++. Start at tensord_connect().
 *
 * tensord_TYPE_NAME is the C++ method Type::NAME, and the C++ headers beside this one say what each does.
 *
 * Errors    A function that can fail returns a tensord_code, and tensord_last_error() then says why. No exception
 *           leaves the library.
 * Results   Out-parameters come last. After a failure they are null or zero.
 * Null      A null argument is TENSORD_INVALID_ARGUMENT. These may be null: options and placements (the defaults),
 *           an array of length 0, what is closed or freed (nothing happens), and whatever is marked optional.
 * Handles   Each handle that you get is yours to close, once, in any order. No function takes over a handle or keeps
 *           a pointer that you pass, unless it says so. Threads may share a handle while none closes or changes it.
 * Memory    A result of const type is borrowed from the handle that it came from, or is static. Strings, records and
 *           lists that are not const are yours: one tensord_free() releases the result with all that it points to.
 * Text      Strings are UTF-8 and end at a NUL.
 * Units     Times are seconds: TENSORD_FOREVER never ends, and a negative one does not wait. Strides and offsets are
 *           bytes.
 * Growth    Later releases add functions and structs, and never change a struct. Start every options struct from its
 *           _INIT macro, which records its size and the defaults.
 */
#ifndef TENSORD_TENSORD_H
#define TENSORD_TENSORD_H

#include <tensord/export.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tensord_client tensord_client;
typedef struct tensord_tensor tensord_tensor;
typedef struct tensord_guard tensord_guard;
typedef struct tensord_value tensord_value; /* A tensor or a bundle. */
typedef struct tensord_watch tensord_watch;
typedef struct tensord_sender tensord_sender;
typedef struct tensord_receiver tensord_receiver;
typedef struct tensord_message tensord_message;
typedef struct tensord_pending_answer tensord_pending_answer;
typedef struct tensord_answer_stream tensord_answer_stream;
struct DLManagedTensorVersioned;

#define TENSORD_FOREVER (__builtin_inf())
#define TENSORD_NO_BOUND INT64_MIN /* A slice's start or stop that is left out. */

typedef int32_t tensord_code;
enum {
  TENSORD_OK = 0,
  TENSORD_NOT_FOUND = 1,
  TENSORD_OUT_OF_MEMORY = 2,
  TENSORD_PERMISSION_DENIED = 3,
  TENSORD_TIMEOUT = 4,
  TENSORD_INVALID_ARGUMENT = 5,
  TENSORD_UNAVAILABLE = 6,
  TENSORD_CLOSED = 7,
  TENSORD_ALREADY_EXISTS = 8,
  TENSORD_UNSUPPORTED = 9,
  TENSORD_SYSTEM = 10,
  TENSORD_CHANGED = 11,
  TENSORD_FAILED = 12
};

typedef int32_t tensord_dtype;
enum {
  TENSORD_BOOL = 1,
  TENSORD_UINT8 = 2,
  TENSORD_UINT16 = 3,
  TENSORD_UINT32 = 4,
  TENSORD_UINT64 = 5,
  TENSORD_INT8 = 6,
  TENSORD_INT16 = 7,
  TENSORD_INT32 = 8,
  TENSORD_INT64 = 9,
  TENSORD_FLOAT16 = 10,
  TENSORD_BFLOAT16 = 11,
  TENSORD_FLOAT32 = 12,
  TENSORD_FLOAT64 = 13,
  TENSORD_COMPLEX32 = 14,
  TENSORD_COMPLEX64 = 15,
  TENSORD_COMPLEX128 = 16,
  TENSORD_FLOAT8_E3M4 = 17,
  TENSORD_FLOAT8_E4M3 = 18,
  TENSORD_FLOAT8_E4M3B11FNUZ = 19,
  TENSORD_FLOAT8_E4M3FN = 20,
  TENSORD_FLOAT8_E4M3FNUZ = 21,
  TENSORD_FLOAT8_E5M2 = 22,
  TENSORD_FLOAT8_E5M2FNUZ = 23,
  TENSORD_FLOAT8_E8M0FNU = 24,
  TENSORD_FLOAT6_E2M3FN = 25,
  TENSORD_FLOAT6_E3M2FN = 26,
  TENSORD_FLOAT4_E2M1FN = 27,
  TENSORD_FLOAT4_E2M1FN_X2 = 28,
  TENSORD_INT4 = 29,
  TENSORD_UINT4 = 30
};

typedef int32_t tensord_memory;
enum { TENSORD_SHM = 1, TENSORD_DMA = 2, TENSORD_CUDA = 3, TENSORD_MEM = 4, TENSORD_AUTO = 5 };

enum { TENSORD_IF_DIFFERENT_ERROR = 0, TENSORD_IF_DIFFERENT_KEEP = 1, TENSORD_IF_DIFFERENT_REPLACE = 2 };

typedef int32_t tensord_policy;
enum { TENSORD_POLICY_BLOCK = 0, TENSORD_POLICY_LATEST = 1 };

/* One pair of a value's meta. */
typedef struct tensord_meta_entry {
  const char* key;
  const char* value;
} tensord_meta_entry;

/* Plane and Image. */
typedef struct tensord_plane {
  uint64_t offset;
  uint32_t pitch;
} tensord_plane;

typedef struct tensord_image {
  uint32_t fourcc, width, height;
  uint32_t plane_count; /* In a request, 0 for the default planes. */
  tensord_plane planes[4];
  uint64_t modifier;
} tensord_image;

/* ---- Options. Every pointer in them is optional. ---- */

/* clang-format off */
typedef struct tensord_placement {
  size_t struct_size;
  const char* pool;
  tensord_memory memory; /* 0 for no preference. */
  const char* device;
  void* stream;
  double timeout;
} tensord_placement;
#define TENSORD_PLACEMENT_INIT {sizeof(tensord_placement), NULL, 0, NULL, NULL, 0}

typedef struct tensord_connect_options {
  size_t struct_size;
  const char* socket;
  double timeout;
  double spin;
} tensord_connect_options;
#define TENSORD_CONNECT_OPTIONS_INIT {sizeof(tensord_connect_options), NULL, 0, 100e-6}

typedef struct tensord_wrap_options {
  size_t struct_size;
  const int64_t* strides; /* One for each axis. */
  bool writable;
  void (*deleter)(void* context); /* Called once, when the last handle goes; never if the wrap fails. */
  void* context;
} tensord_wrap_options;
#define TENSORD_WRAP_OPTIONS_INIT {sizeof(tensord_wrap_options), NULL, true, NULL, NULL}

typedef struct tensord_put_options {
  size_t struct_size;
  const tensord_meta_entry* meta;
  size_t meta_count;
  bool replace;
  bool writable;
  bool evictable;
  double ttl;
  const tensord_placement* placement;
} tensord_put_options;
#define TENSORD_PUT_OPTIONS_INIT {sizeof(tensord_put_options), NULL, 0, true, false, false, TENSORD_FOREVER, NULL}

typedef struct tensord_patch_options {
  size_t struct_size;
  const tensord_meta_entry* meta;
  size_t meta_count;
  const uint64_t* if_revision;
  double timeout;
  void* stream;
} tensord_patch_options;
#define TENSORD_PATCH_OPTIONS_INIT {sizeof(tensord_patch_options), NULL, 0, NULL, 0, NULL}

typedef struct tensord_get_options {
  size_t struct_size;
  bool writable;
  double timeout;
  uint64_t newer_than;
} tensord_get_options;
#define TENSORD_GET_OPTIONS_INIT {sizeof(tensord_get_options), false, 0, 0}

typedef struct tensord_get_or_put_options {
  size_t struct_size;
  double timeout;
  const tensord_put_options* put;
 uint64_t newer_than;
} tensord_get_or_put_options;
#define TENSORD_GET_OR_PUT_OPTIONS_INIT {sizeof(tensord_get_or_put_options), TENSORD_FOREVER, NULL, 0}

typedef struct tensord_load_options {
  size_t struct_size;
  int32_t if_different;
  bool reload;
  bool evictable;
  double timeout;
  double ttl;
  const tensord_placement* placement;
  /* Any code but TENSORD_OK cancels the load, which returns that code. */
  tensord_code (*progress)(void* context, uint64_t done, uint64_t total);
  void* context;
} tensord_load_options;
#define TENSORD_LOAD_OPTIONS_INIT \
  {sizeof(tensord_load_options), TENSORD_IF_DIFFERENT_ERROR, false, false, TENSORD_FOREVER, TENSORD_FOREVER, NULL, NULL, NULL}

typedef struct tensord_import_options {
  size_t struct_size;
  const int64_t* shape;
  size_t rank; /* 0 for one axis over the whole DMA-BUF. */
  tensord_dtype dtype;
  const char* pool;
  void (*on_release)(void* context);
  void* context;
} tensord_import_options;
#define TENSORD_IMPORT_OPTIONS_INIT {sizeof(tensord_import_options), NULL, 0, TENSORD_UINT8, NULL, NULL, NULL}

typedef struct tensord_share_options {
  size_t struct_size;
  double ttl;
  uint32_t claims;
  const tensord_placement* placement;
} tensord_share_options;
#define TENSORD_SHARE_OPTIONS_INIT {sizeof(tensord_share_options), 60, 1, NULL}

typedef struct tensord_sender_options {
  size_t struct_size;
  uint32_t min_receivers;
  uint32_t max_held; /* 0 for no limit. */
  double spin;
} tensord_sender_options;
#define TENSORD_SENDER_OPTIONS_INIT {sizeof(tensord_sender_options), 0, 0, 100e-6}

typedef struct tensord_receiver_options {
  size_t struct_size;
  tensord_policy policy;
  uint32_t depth; /* 0 for the policy's default. */
  bool until_closed;
  double spin;
} tensord_receiver_options;
#define TENSORD_RECEIVER_OPTIONS_INIT {sizeof(tensord_receiver_options), TENSORD_POLICY_BLOCK, 0, false, 100e-6}

typedef struct tensord_send_options {
  size_t struct_size;
  const tensord_meta_entry* meta;
  size_t meta_count;
  double timeout;
  const tensord_placement* placement;
} tensord_send_options;
#define TENSORD_SEND_OPTIONS_INIT {sizeof(tensord_send_options), NULL, 0, TENSORD_FOREVER, NULL}
/* clang-format on */

/* ---- Records ---- */

typedef struct tensord_pool_info {
  const char* name;
  tensord_memory memory;
  uint64_t capacity_bytes, reserved_bytes, used_bytes, buffers, pooled_bytes, padding_bytes, hits, misses, returned;
  double hit_ratio;
} tensord_pool_info;

typedef struct tensord_name_info {
  const char* name;
  const char* pool;
  uint64_t revision, nbytes, tensors;
  bool is_bundle, writable;
  tensord_dtype dtype; /* 0 for a bundle. */
  const int64_t* shape;
  size_t rank;
  uint32_t owner;
  double age;
  double ttl; /* TENSORD_FOREVER if it has none. */
  bool evictable;
} tensord_name_info;

/* NameDetails. */
typedef struct tensord_name_details {
  const tensord_name_info* info;
  bool resident, persistent;
} tensord_name_details;

typedef struct tensord_name_event {
  const char* name;
  uint64_t revision;
  bool removed;
} tensord_name_event;

/* ClientInfo. */
typedef struct tensord_peer_info {
  uint64_t id;
  int32_t pid;
  uint32_t uid;
  const char* command;
  uint64_t buffers, held_bytes, cached_bytes;
  double age;
} tensord_peer_info;

typedef struct tensord_holding_info {
  const char* name;
  uint64_t revision;
  bool current;
  uint64_t buffers, held_bytes;
  double age;
} tensord_holding_info;

typedef struct tensord_status {
  int32_t pid;
  const char* version;
  const char* socket;
  double uptime;
  uint64_t clients, names, tickets, waiting, requests;
} tensord_status;

typedef struct tensord_end_info {
  uint64_t id, client;
  int32_t pid;
  uint32_t uid;
  const char* command;
  double age;
  uint64_t messages;
  tensord_policy policy;
  uint32_t depth;
  uint64_t queued, kept, dropped;
} tensord_end_info;

typedef struct tensord_channel_info {
  const char* name;
  const tensord_end_info* const* senders;
  size_t sender_count;
  const tensord_end_info* const* receivers;
  size_t receiver_count;
} tensord_channel_info;

typedef struct tensord_end_details {
  const tensord_end_info* info;
  const char* group;
} tensord_end_details;

typedef struct tensord_channel_details {
  const char* name;
  const tensord_end_details* const* senders;
  size_t sender_count;
  const tensord_end_details* const* receivers;
  size_t receiver_count;
} tensord_channel_details;

/* ---- The library ---- */

TENSORD_API const char* tensord_version(void);
/* Why this thread's last failed call failed, or "". The next failure on this thread overwrites it. */
TENSORD_API const char* tensord_last_error(void);
TENSORD_API void tensord_free(void* result);

/* Each gives "unknown" for a number that has no name. */
TENSORD_API const char* tensord_code_to_string(tensord_code code);
TENSORD_API const char* tensord_dtype_to_string(tensord_dtype dtype);
TENSORD_API const char* tensord_memory_to_string(tensord_memory memory);
TENSORD_API tensord_code tensord_parse_dtype(const char* name, tensord_dtype* dtype);
TENSORD_API tensord_code tensord_parse_memory(const char* name, tensord_memory* memory);
TENSORD_API tensord_code tensord_bits_of(tensord_dtype dtype, uint32_t* bits);

/* ---- Tensors that need no daemon ---- */

TENSORD_API tensord_code tensord_empty(const int64_t* shape, size_t rank, tensord_dtype dtype, tensord_tensor** result);
TENSORD_API tensord_code tensord_zeros(const int64_t* shape, size_t rank, tensord_dtype dtype, tensord_tensor** result);
/* A copy of contiguous data: tensord::tensor(). */
TENSORD_API tensord_code tensord_from_data(const void* data, const int64_t* shape, size_t rank, tensord_dtype dtype,
                                           tensord_tensor** result);
/* Keeps `data`, without a copy. */
TENSORD_API tensord_code tensord_wrap(void* data, const int64_t* shape, size_t rank, tensord_dtype dtype,
                                      const tensord_wrap_options* options, tensord_tensor** result);
/* Takes over `managed`, unless it fails. */
TENSORD_API tensord_code tensord_from_dlpack(struct DLManagedTensorVersioned* managed, tensord_tensor** result);

/* ---- Tensors ---- */

/* Another handle on the same bytes. */
TENSORD_API tensord_code tensord_tensor_dup(const tensord_tensor* tensor, tensord_tensor** result);
TENSORD_API void tensord_tensor_close(tensord_tensor* tensor);

TENSORD_API tensord_code tensord_tensor_dtype(const tensord_tensor* tensor, tensord_dtype* dtype);
TENSORD_API tensord_code tensord_tensor_shape(const tensord_tensor* tensor, const int64_t** shape, size_t* rank);
/* `count` is the rank, or 0 for a packed dtype. */
TENSORD_API tensord_code tensord_tensor_strides(const tensord_tensor* tensor, const int64_t** strides, size_t* count);
TENSORD_API tensord_code tensord_tensor_offset(const tensord_tensor* tensor, uint64_t* offset);
TENSORD_API tensord_code tensord_tensor_size(const tensord_tensor* tensor, uint64_t* size);
TENSORD_API tensord_code tensord_tensor_nbytes(const tensord_tensor* tensor, uint64_t* nbytes);
TENSORD_API tensord_code tensord_tensor_is_contiguous(const tensord_tensor* tensor, bool* is_contiguous);
TENSORD_API tensord_code tensord_tensor_memory(const tensord_tensor* tensor, tensord_memory* memory);
TENSORD_API tensord_code tensord_tensor_device(const tensord_tensor* tensor, char** device);
TENSORD_API tensord_code tensord_tensor_pool(const tensord_tensor* tensor, char** pool);
TENSORD_API tensord_code tensord_tensor_writable(const tensord_tensor* tensor, bool* writable);
TENSORD_API tensord_code tensord_tensor_is_external(const tensord_tensor* tensor, bool* is_external);
TENSORD_API tensord_code tensord_tensor_shm_name(const tensord_tensor* tensor, char** name);
TENSORD_API tensord_code tensord_tensor_shm_offset(const tensord_tensor* tensor, uint64_t* offset);
TENSORD_API tensord_code tensord_tensor_to_string(const tensord_tensor* tensor, char** text);

/* The first element, valid while any handle on the buffer lives. Neither is for tensord_free(). */
TENSORD_API tensord_code tensord_tensor_data(const tensord_tensor* tensor, const void** data);
TENSORD_API tensord_code tensord_tensor_mutable_data(const tensord_tensor* tensor, void** data);

TENSORD_API tensord_code tensord_tensor_view(const tensord_tensor* tensor, const int64_t* shape, size_t rank,
                                             tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_slice(const tensord_tensor* tensor, int64_t axis, int64_t start, int64_t stop,
                                              int64_t step, tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_select(const tensord_tensor* tensor, int64_t axis, int64_t index,
                                               tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_permute(const tensord_tensor* tensor, const int64_t* axes, size_t rank,
                                                tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_as_strided(const tensord_tensor* tensor, const int64_t* shape,
                                                   const int64_t* strides, size_t rank, int64_t offset,
                                                   tensord_tensor** result);

TENSORD_API tensord_code tensord_tensor_clone(const tensord_tensor* tensor, const tensord_placement* placement,
                                              tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_to(const tensord_tensor* tensor, const tensord_placement* placement,
                                           tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_copy_from(const tensord_tensor* tensor, const tensord_tensor* source);

TENSORD_API tensord_code tensord_tensor_version(const tensord_tensor* tensor, uint64_t* version);
/* `version` is optional. */
TENSORD_API tensord_code tensord_tensor_increment_version(const tensord_tensor* tensor, uint64_t* version);
/* A null gradient stands for none, in both. */
TENSORD_API tensord_code tensord_tensor_grad(const tensord_tensor* tensor, tensord_tensor** gradient);
TENSORD_API tensord_code tensord_tensor_set_grad(const tensord_tensor* tensor, const tensord_tensor* gradient);

TENSORD_API tensord_code tensord_tensor_ref_count(const tensord_tensor* tensor, uint64_t* count);
TENSORD_API tensord_code tensord_tensor_can_mut(const tensord_tensor* tensor, bool* can_mut);
/* Changes the handle, so ask for its data, shape and strides again. */
TENSORD_API tensord_code tensord_tensor_make_mut(tensord_tensor* tensor);
TENSORD_API tensord_code tensord_tensor_reclaim(const tensord_tensor* tensor, double timeout);
/* `stream` is a cudaStream_t. */
TENSORD_API tensord_code tensord_tensor_use_on(const tensord_tensor* tensor, void* stream);
TENSORD_API tensord_code tensord_tensor_pin(const tensord_tensor* tensor, bool* pinned);
TENSORD_API tensord_code tensord_tensor_is_pinned(const tensord_tensor* tensor, bool* is_pinned);
TENSORD_API tensord_code tensord_tensor_share(const tensord_tensor* tensor, const tensord_share_options* options,
                                              char** ticket);
/* The consumer calls the result's deleter. */
TENSORD_API tensord_code tensord_tensor_to_dlpack(const tensord_tensor* tensor,
                                                  struct DLManagedTensorVersioned** managed);

/* ---- Images and DMA-BUFs ---- */

TENSORD_API tensord_code tensord_parse_fourcc(const char* name, uint32_t* fourcc);
TENSORD_API tensord_code tensord_fourcc_name(uint32_t fourcc, char** name);
TENSORD_API tensord_code tensord_client_empty_image(const tensord_client* client, const tensord_image* image,
                                                    const tensord_placement* placement, tensord_tensor** result);
TENSORD_API tensord_code tensord_tensor_as_image(const tensord_tensor* tensor, const tensord_image* image,
                                                 tensord_tensor** result);
/* All zeros for a tensor that is no image. */
TENSORD_API tensord_code tensord_tensor_image(const tensord_tensor* tensor, tensord_image* image);
TENSORD_API tensord_code tensord_tensor_plane(const tensord_tensor* tensor, int64_t index, tensord_tensor** result);
/* The descriptor is yours to close. After a failure it is -1. */
TENSORD_API tensord_code tensord_tensor_export_dma_buf(const tensord_tensor* tensor, int* descriptor);
TENSORD_API tensord_code tensord_client_import_dma_buf(const tensord_client* client, int descriptor,
                                                       const tensord_import_options* options, tensord_tensor** result);

/* ---- Guards ---- */

TENSORD_API tensord_code tensord_tensor_read(const tensord_tensor* tensor, double timeout, tensord_guard** guard);
TENSORD_API tensord_code tensord_tensor_write(const tensord_tensor* tensor, double timeout, tensord_guard** guard);
TENSORD_API tensord_code tensord_guard_data(const tensord_guard* guard, const void** data);
/* Only for a guard from tensord_tensor_write(). */
TENSORD_API tensord_code tensord_guard_mutable_data(const tensord_guard* guard, void** data);
TENSORD_API tensord_code tensord_guard_torn(const tensord_guard* guard, bool* torn);
/* The handle is gone even when this returns TENSORD_CHANGED. */
TENSORD_API tensord_code tensord_guard_close(tensord_guard* guard);

/* ---- Values and bundles ---- */

TENSORD_API tensord_code tensord_value_from_tensor(const tensord_tensor* tensor, tensord_value** result);
TENSORD_API tensord_code tensord_value_from_bundle(const char* const* keys, tensord_tensor* const* tensors,
                                                   size_t count, tensord_value** result);
TENSORD_API void tensord_value_close(tensord_value* value);

TENSORD_API tensord_code tensord_value_is_bundle(const tensord_value* value, bool* is_bundle);
TENSORD_API tensord_code tensord_value_tensor(const tensord_value* value, tensord_tensor** result);
/* In the byte order of the keys. */
TENSORD_API tensord_code tensord_value_meta(const tensord_value* value, const tensord_meta_entry** meta, size_t* count);
TENSORD_API tensord_code tensord_value_revision(const tensord_value* value, uint64_t* revision);
TENSORD_API tensord_code tensord_save(const tensord_value* value, const char* path);

/* For a value that is a bundle. */
TENSORD_API tensord_code tensord_bundle_size(const tensord_value* value, size_t* size);
TENSORD_API tensord_code tensord_bundle_nbytes(const tensord_value* value, uint64_t* nbytes);
TENSORD_API tensord_code tensord_bundle_contains(const tensord_value* value, const char* key, bool* contains);
TENSORD_API tensord_code tensord_bundle_get(const tensord_value* value, const char* key, tensord_tensor** result);
/* The entry at an index, in the bundle's order. */
TENSORD_API tensord_code tensord_bundle_at(const tensord_value* value, size_t index, const char** key,
                                           tensord_tensor** result);

/* ---- Clients ---- */

TENSORD_API tensord_code tensord_connect(const tensord_connect_options* options, tensord_client** client);
TENSORD_API void tensord_client_close(tensord_client* client);

TENSORD_API tensord_code tensord_client_empty(const tensord_client* client, const int64_t* shape, size_t rank,
                                              tensord_dtype dtype, const tensord_placement* placement,
                                              tensord_tensor** result);
TENSORD_API tensord_code tensord_client_zeros(const tensord_client* client, const int64_t* shape, size_t rank,
                                              tensord_dtype dtype, const tensord_placement* placement,
                                              tensord_tensor** result);
/* The two forms of Client::tensor(): a copy of contiguous data, and of any tensor. */
TENSORD_API tensord_code tensord_client_from_data(const tensord_client* client, const void* data, const int64_t* shape,
                                                  size_t rank, tensord_dtype dtype, const tensord_placement* placement,
                                                  tensord_tensor** result);
TENSORD_API tensord_code tensord_client_tensor(const tensord_client* client, const tensord_tensor* source,
                                               const tensord_placement* placement, tensord_tensor** result);

/* `revision` is optional wherever it is a result. */
TENSORD_API tensord_code tensord_client_put(const tensord_client* client, const char* name, const tensord_value* value,
                                            const tensord_put_options* options, uint64_t* revision);
TENSORD_API tensord_code tensord_client_put_if_revision(const tensord_client* client, const char* name,
                                                        const tensord_value* value, uint64_t if_revision,
                                                        const tensord_put_options* options, uint64_t* revision);
/* `tensors` is a bundle. */
TENSORD_API tensord_code tensord_client_patch(const tensord_client* client, const char* name,
                                              const tensord_value* tensors, const tensord_patch_options* options,
                                              uint64_t* revision);
TENSORD_API tensord_code tensord_client_get(const tensord_client* client, const char* name,
                                            const tensord_get_options* options, tensord_value** result);
/* The library takes over the value that `make` stores. Any code from it but TENSORD_OK ends the call with that code.
 * `context` is optional. */
TENSORD_API tensord_code tensord_client_get_or_put(const tensord_client* client, const char* name,
                                                   tensord_code (*make)(void* context, tensord_value** made),
                                                   void* context, const tensord_get_or_put_options* options,
                                                   tensord_value** result);
TENSORD_API tensord_code tensord_client_load(const tensord_client* client, const char* name, const char* path,
                                             const tensord_load_options* options, tensord_value** result);
/* Converts tensors of float16, bfloat16, float32 and float64 to this one of the four as they are read. */
TENSORD_API tensord_code tensord_client_load_as(const tensord_client* client, const char* name, const char* path,
                                                tensord_dtype dtype, const tensord_load_options* options,
                                                tensord_value** result);
TENSORD_API tensord_code tensord_client_remove(const tensord_client* client, const char* name);
TENSORD_API tensord_code tensord_client_contains(const tensord_client* client, const char* name, bool* contains);
TENSORD_API tensord_code tensord_client_peek(const tensord_client* client, const char* name, tensord_value** result);

/* Batches. Each array is the caller's, and has `count` entries. `revisions` and `removed` are optional. A missing
 * name's value is null, and after a failure all are. */
TENSORD_API tensord_code tensord_client_put_many(const tensord_client* client, const char* const* names,
                                                 tensord_value* const* values, size_t count,
                                                 const tensord_put_options* options, uint64_t* revisions);
TENSORD_API tensord_code tensord_client_get_many(const tensord_client* client, const char* const* names, size_t count,
                                                 tensord_value** values);
TENSORD_API tensord_code tensord_client_contains_many(const tensord_client* client, const char* const* names,
                                                      size_t count, bool* contains);
TENSORD_API tensord_code tensord_client_remove_many(const tensord_client* client, const char* const* names,
                                                    size_t count, size_t* removed);

/* These are the calls above with Persist::yes. */
TENSORD_API tensord_code tensord_client_put_persistent(const tensord_client* client, const char* name,
                                                       const tensord_value* value, const tensord_put_options* options,
                                                       uint64_t* revision);
TENSORD_API tensord_code tensord_client_put_if_revision_persistent(const tensord_client* client, const char* name,
                                                                   const tensord_value* value, uint64_t if_revision,
                                                                   const tensord_put_options* options,
                                                                   uint64_t* revision);
TENSORD_API tensord_code tensord_client_put_many_persistent(const tensord_client* client, const char* const* names,
                                                            tensord_value* const* values, size_t count,
                                                            const tensord_put_options* options, uint64_t* revisions);
TENSORD_API tensord_code tensord_client_get_or_put_persistent(const tensord_client* client, const char* name,
                                                              tensord_code (*make)(void* context, tensord_value** made),
                                                              void* context, const tensord_get_or_put_options* options,
                                                              tensord_value** result);
TENSORD_API tensord_code tensord_client_load_persistent(const tensord_client* client, const char* name,
                                                        const char* path, const tensord_load_options* options,
                                                        tensord_value** result);
TENSORD_API tensord_code tensord_client_load_as_persistent(const tensord_client* client, const char* name,
                                                           const char* path, tensord_dtype dtype,
                                                           const tensord_load_options* options, tensord_value** result);

TENSORD_API tensord_code tensord_client_share(const tensord_client* client, const tensord_value* value,
                                              const tensord_share_options* options, char** ticket);
TENSORD_API tensord_code tensord_client_claim(const tensord_client* client, const char* ticket, tensord_value** result);

/* `prefix`, `pool`, `holding` and `bytes` are optional. */
TENSORD_API tensord_code tensord_client_names(const tensord_client* client, const char* prefix, char*** names,
                                              size_t* count);
TENSORD_API tensord_code tensord_client_list(const tensord_client* client, const char* prefix,
                                             tensord_name_info*** names, size_t* count);
TENSORD_API tensord_code tensord_client_clients(const tensord_client* client, const char* holding,
                                                tensord_peer_info*** clients, size_t* count);
TENSORD_API tensord_code tensord_client_trim(const tensord_client* client, const char* pool, uint64_t* bytes);

TENSORD_API tensord_code tensord_client_pools(const tensord_client* client, tensord_pool_info*** pools, size_t* count);
TENSORD_API tensord_code tensord_client_holdings(const tensord_client* client, int32_t pid,
                                                 tensord_holding_info*** holdings, size_t* count);
TENSORD_API tensord_code tensord_client_metrics(const tensord_client* client, char** text);
TENSORD_API tensord_code tensord_client_status(const tensord_client* client, tensord_status** status);
TENSORD_API tensord_code tensord_client_info(const tensord_client* client, const char* name, tensord_name_info** info);
TENSORD_API tensord_code tensord_client_details(const tensord_client* client, const char* name,
                                                tensord_name_details** details);
TENSORD_API tensord_code tensord_client_list_details(const tensord_client* client, const char* prefix,
                                                     tensord_name_details*** names, size_t* count);

/* ---- Watches ---- */

/* `prefix` is optional. */
TENSORD_API tensord_code tensord_client_watch(const tensord_client* client, const char* prefix, tensord_watch** watch);
TENSORD_API void tensord_watch_close(tensord_watch* watch);
TENSORD_API tensord_code tensord_watch_recv(const tensord_watch* watch, double timeout, tensord_name_event** event);
TENSORD_API tensord_code tensord_watch_synced(const tensord_watch* watch, bool* synced);

/* ---- Channels ---- */

TENSORD_API tensord_code tensord_client_sender(const tensord_client* client, const char* channel,
                                               const tensord_sender_options* options, tensord_sender** sender);
TENSORD_API tensord_code tensord_client_receiver(const tensord_client* client, const char* channel,
                                                 const tensord_receiver_options* options, tensord_receiver** receiver);
TENSORD_API tensord_code tensord_client_sender_with_retries(const tensord_client* client, const char* channel,
                                                            const tensord_sender_options* options, uint32_t retries,
                                                            tensord_sender** sender);
TENSORD_API tensord_code tensord_client_receiver_in_group(const tensord_client* client, const char* channel,
                                                          const tensord_receiver_options* options, const char* group,
                                                          tensord_receiver** receiver);
TENSORD_API tensord_code tensord_client_channels(const tensord_client* client, tensord_channel_info*** channels,
                                                 size_t* count);
TENSORD_API tensord_code tensord_client_channel_details(const tensord_client* client,
                                                        tensord_channel_details*** channels, size_t* count);

TENSORD_API void tensord_sender_close(tensord_sender* sender);
/* `reached` is optional in both. */
TENSORD_API tensord_code tensord_sender_send(const tensord_sender* sender, const tensord_value* value,
                                             const tensord_send_options* options, uint32_t* reached);
TENSORD_API tensord_code tensord_sender_send_tensor(const tensord_sender* sender, const tensord_tensor* tensor,
                                                    const tensord_send_options* options, uint32_t* reached);
TENSORD_API tensord_code tensord_sender_request(const tensord_sender* sender, const tensord_value* value,
                                                const tensord_send_options* options, tensord_message** answer);
TENSORD_API tensord_code tensord_sender_begin_request(const tensord_sender* sender, const tensord_value* value,
                                                      const tensord_send_options* options,
                                                      tensord_pending_answer** pending);
TENSORD_API tensord_code tensord_sender_stream(const tensord_sender* sender, const tensord_value* value,
                                               const tensord_send_options* options, tensord_answer_stream** stream);
TENSORD_API tensord_code tensord_sender_fd(const tensord_sender* sender, int* fd);
TENSORD_API tensord_code tensord_sender_clear_fd(const tensord_sender* sender);

TENSORD_API void tensord_pending_answer_close(tensord_pending_answer* pending);
TENSORD_API tensord_code tensord_pending_answer_wait(const tensord_pending_answer* pending, double timeout,
                                                     tensord_message** answer);
/* TENSORD_OK and a null answer instead of TENSORD_TIMEOUT. */
TENSORD_API tensord_code tensord_pending_answer_try_wait(const tensord_pending_answer* pending, double timeout,
                                                         tensord_message** answer);

TENSORD_API void tensord_answer_stream_close(tensord_answer_stream* stream);
/* TENSORD_OK and a null part after the last. */
TENSORD_API tensord_code tensord_answer_stream_next(const tensord_answer_stream* stream, double timeout,
                                                    tensord_message** part);
/* The same instead of TENSORD_TIMEOUT too. */
TENSORD_API tensord_code tensord_answer_stream_try_next(const tensord_answer_stream* stream, double timeout,
                                                        tensord_message** part);
TENSORD_API tensord_code tensord_answer_stream_ended(const tensord_answer_stream* stream, bool* ended);

TENSORD_API void tensord_receiver_close(tensord_receiver* receiver);
TENSORD_API tensord_code tensord_receiver_recv(const tensord_receiver* receiver, double timeout,
                                               tensord_message** message);
/* TENSORD_OK and a null message instead of TENSORD_TIMEOUT. */
TENSORD_API tensord_code tensord_receiver_try_recv(const tensord_receiver* receiver, double timeout,
                                                   tensord_message** message);
/* `messages` has room for `max_size`. Close each of the first `count`. */
TENSORD_API tensord_code tensord_receiver_recv_batch(const tensord_receiver* receiver, size_t max_size, double max_wait,
                                                     double timeout, tensord_message** messages, size_t* count);
TENSORD_API tensord_code tensord_receiver_dropped(const tensord_receiver* receiver, uint64_t* dropped);
TENSORD_API tensord_code tensord_receiver_fd(const tensord_receiver* receiver, int* fd);

TENSORD_API void tensord_message_close(tensord_message* message);
/* Borrowed from the message. Its meta is the message's, and tensors taken from it outlive the message. */
TENSORD_API tensord_code tensord_message_value(const tensord_message* message, const tensord_value** value);
TENSORD_API tensord_code tensord_message_tensor(const tensord_message* message, tensord_tensor** result);
TENSORD_API tensord_code tensord_message_sequence(const tensord_message* message, uint64_t* sequence);
TENSORD_API tensord_code tensord_message_is_request(const tensord_message* message, bool* is_request);
TENSORD_API tensord_code tensord_message_cancelled(const tensord_message* message, bool* cancelled);
/* `delivered` is optional in all four. */
TENSORD_API tensord_code tensord_message_reply(const tensord_message* message, const tensord_value* value,
                                               const tensord_send_options* options, bool* delivered);
/* A part of the answer. `timeout` is how long to wait while the stream is full. */
TENSORD_API tensord_code tensord_message_reply_more(const tensord_message* message, const tensord_value* value,
                                                    const tensord_send_options* options, double timeout,
                                                    bool* delivered);
TENSORD_API tensord_code tensord_message_end(const tensord_message* message, bool* delivered);
TENSORD_API tensord_code tensord_message_fail(const tensord_message* message, const char* text, bool* delivered);

#ifdef __cplusplus
}
#endif

#endif
