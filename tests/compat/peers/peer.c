/* A client for tests/compat/peer.py to drive, which describes the commands. It uses only the first release's API. */

#include <sys/wait.h>
#include <unistd.h>

#include <tensord/tensord.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kPatience = 60 };

#define TRY(call)                              \
  do {                                         \
    const tensord_code failure = (call);       \
    if (failure != TENSORD_OK) return failure; \
  } while (0)

/* A value, which either is owned or is borrowed from a message. */
typedef struct {
  const tensord_value* value;
  tensord_value* owned;
  tensord_message* message;
} Held;

static tensord_client* client;
static tensord_sender* sender;
static tensord_receiver* receiver;
static Held last, held;
static tensord_value* made;
static char* words[5];
static int word_count;

static bool is(const char* command) { return strcmp(words[0], command) == 0; }

static void drop(Held* what) {
  if (what->value != last.value || what->value != held.value) {
    tensord_value_close(what->owned);
    tensord_message_close(what->message);
  }
  *what = (Held){0};
}

/* The seed and the count end a command. */
static int64_t seed(void) { return strtoll(words[word_count - 2], NULL, 10); }

static tensord_code make(void* context, tensord_value** result) {
  const int64_t count = strtoll(words[word_count - 1], NULL, 10);
  const tensord_placement placement = TENSORD_PLACEMENT_INIT;
  const char* keys[] = {"all", "back"};
  tensord_tensor* tensors[2] = {0};
  void* data = NULL;
  (void)context;
  TRY(tensord_client_empty(client, &count, 1, TENSORD_INT64, &placement, &tensors[0]));
  TRY(tensord_tensor_mutable_data(tensors[0], &data));
  for (int64_t at = 0, first = seed() * 1000003; at < count; ++at) ((int64_t*)data)[at] = first + at;
  TRY(tensord_tensor_slice(tensors[0], 0, TENSORD_NO_BOUND, TENSORD_NO_BOUND, -2, &tensors[1]));
  TRY(seed() % 2 == 0 ? tensord_value_from_tensor(tensors[0], result)
                      : tensord_value_from_bundle(keys, tensors, 2, result));
  tensord_tensor_close(tensors[0]);
  tensord_tensor_close(tensors[1]);
  return TENSORD_OK;
}

static tensord_code print_digest(const tensord_value* value, const char* key) {
  tensord_tensor* tensor = NULL;
  const void* data = NULL;
  const int64_t *shape = NULL, *strides = NULL;
  size_t rank = 0;
  uint64_t sum = 0;
  TRY(key != NULL ? tensord_bundle_get(value, key, &tensor) : tensord_value_tensor(value, &tensor));
  TRY(tensord_tensor_data(tensor, &data));
  TRY(tensord_tensor_shape(tensor, &shape, &rank));
  TRY(tensord_tensor_strides(tensor, &strides, &rank));
  for (int64_t at = 0; at < shape[0]; ++at) sum += ((const uint64_t*)data)[at * (strides[0] / 8)] * (at + 1);
  printf(" %" PRIu64, sum);
  tensord_tensor_close(tensor);
  return TENSORD_OK;
}

static tensord_code describe(const tensord_value* value) {
  const tensord_meta_entry* meta = NULL;
  size_t meta_count = 0;
  uint64_t revision = 0;
  bool is_bundle = false;
  TRY(tensord_value_revision(value, &revision));
  TRY(tensord_value_meta(value, &meta, &meta_count));
  TRY(tensord_value_is_bundle(value, &is_bundle));
  printf(" %" PRIu64 " %s", revision, meta_count > 0 ? meta[0].value : "-");
  TRY(print_digest(value, is_bundle ? "all" : NULL));
  return is_bundle ? print_digest(value, "back") : TENSORD_OK;
}

static tensord_code take(tensord_value* value, tensord_message* message) {
  drop(&last);
  last = (Held){value, value, message};
  if (message != NULL) TRY(tensord_message_value(message, &last.value));
  return describe(last.value);
}

static tensord_code get(const char* name) {
  const tensord_get_options options = TENSORD_GET_OPTIONS_INIT;
  tensord_value* value = NULL;
  TRY(tensord_client_get(client, name, &options, &value));
  return take(value, NULL);
}

static tensord_code publish(void) {
  const tensord_meta_entry meta = {"seed", words[2]};
  tensord_put_options options = TENSORD_PUT_OPTIONS_INIT;
  options.meta = &meta;
  options.meta_count = seed() % 2;
  if (is("make")) {
    tensord_get_or_put_options once = TENSORD_GET_OR_PUT_OPTIONS_INIT;
    tensord_value* value = NULL;
    once.put = &options;
    TRY(tensord_client_get_or_put(client, words[1], make, NULL, &once, &value));
    return take(value, NULL);
  }
  uint64_t revision = 0;
  TRY(make(NULL, &made));
  TRY(tensord_client_put(client, words[1], made, &options, &revision));
  printf("%" PRIu64, revision);
  return TENSORD_OK;
}

static tensord_code transmit(void) {
  const tensord_meta_entry meta = {"seed", words[1]};
  tensord_send_options options = TENSORD_SEND_OPTIONS_INIT;
  tensord_message* answer = NULL;
  uint32_t reached = 0;
  bool delivered = false;
  options.timeout = kPatience;
  if (is("forward")) {
    TRY(tensord_value_meta(last.value, &options.meta, &options.meta_count));
  } else {
    options.meta = &meta;
    options.meta_count = seed() % 2;
    TRY(make(NULL, &made));
  }
  if (is("request")) {
    TRY(tensord_sender_request(sender, made, &options, &answer));
    return take(NULL, answer);
  }
  TRY(is("reply") ? tensord_message_reply(last.message, made, &options, &delivered)
                  : tensord_sender_send(sender, is("forward") ? last.value : made, &options, &reached));
  printf("%" PRIu32, reached + delivered);
  return TENSORD_OK;
}

static tensord_code put_counter(const char* name) {
  const int64_t count = 1;
  tensord_put_options options = TENSORD_PUT_OPTIONS_INIT;
  tensord_tensor* tensor = NULL;
  options.writable = true;
  TRY(tensord_client_zeros(client, &count, 1, TENSORD_INT64, NULL, &tensor));
  TRY(tensord_value_from_tensor(tensor, &made));
  tensord_tensor_close(tensor);
  return tensord_client_put(client, name, made, &options, NULL);
}

static tensord_code add(const char* name) {
  tensord_get_options options = TENSORD_GET_OPTIONS_INIT;
  tensord_tensor* tensor = NULL;
  tensord_guard* guard = NULL;
  void* data = NULL;
  options.writable = true;
  TRY(tensord_client_get(client, name, &options, &made));
  TRY(tensord_value_tensor(made, &tensor));
  TRY(tensord_tensor_write(tensor, kPatience, &guard));
  TRY(tensord_guard_mutable_data(guard, &data));
  printf("%" PRId64, ++*(int64_t*)data);
  tensord_tensor_close(tensor);
  return tensord_guard_close(guard);
}

static tensord_code report(const char* name) {
  tensord_status* status = NULL;
  tensord_pool_info** pools = NULL;
  tensord_name_info* info = NULL;
  tensord_channel_info** channels = NULL;
  size_t count = 0;
  TRY(tensord_client_status(client, &status));
  TRY(tensord_client_pools(client, &pools, &count));
  TRY(tensord_client_info(client, name, &info));
  TRY(tensord_client_channels(client, &channels, &count));
  printf("%" PRId32 " %" PRIu64 " %s %" PRIu64 " %" PRIu64 " %" PRId64 " %s %" PRIu32, status->pid, status->names,
         pools[0]->name, pools[0]->capacity_bytes, info->revision, info->shape[0], channels[0]->name,
         channels[0]->receivers[0]->depth);
  tensord_free(status);
  tensord_free((void*)pools);
  tensord_free(info);
  tensord_free((void*)channels);
  return TENSORD_OK;
}

static void in_child(const char* name) {
  int status = 0;
  if (fork() == 0) _exit(describe(held.value) || get(name) || puts("") < 0 || fflush(stdout));
  if (wait(&status) < 0 || status != 0) abort();
}

/* The commands whose answer is "ok". */
static tensord_code obey_quietly(const char* name) {
  if (is("remove")) return tensord_client_remove(client, name);
  if (is("counter")) return put_counter(name);
  if (is("sender")) {
    tensord_sender_options options = TENSORD_SENDER_OPTIONS_INIT;
    options.min_receivers = 1;
    tensord_sender_close(sender);
    return tensord_client_sender(client, name, &options, &sender);
  }
  if (is("receiver")) {
    tensord_receiver_options options = TENSORD_RECEIVER_OPTIONS_INIT;
    options.depth = 5;
    tensord_receiver_close(receiver);
    return tensord_client_receiver(client, name, &options, &receiver);
  }
  if (is("forked")) {
    in_child(name);
  } else if (is("keep")) {
    drop(&held);
    held = last;
  } else {
    abort();
  }
  return TENSORD_OK;
}

static tensord_code obey(const char* name) {
  tensord_value* value = NULL;
  if (is("put") || is("make")) return publish();
  if (is("send") || is("forward") || is("request") || is("reply")) return transmit();
  if (is("get")) return get(name);
  if (is("kept")) return describe(held.value);
  if (is("add")) return add(name);
  if (is("report")) return report(name);
  if (is("load") || is("claim")) {
    const tensord_load_options options = TENSORD_LOAD_OPTIONS_INIT;
    TRY(is("load") ? tensord_client_load(client, name, words[2], &options, &value)
                   : tensord_client_claim(client, name, &value));
    return take(value, NULL);
  }
  if (is("recv")) {
    tensord_message* message = NULL;
    TRY(tensord_receiver_recv(receiver, kPatience, &message));
    return take(NULL, message);
  }
  if (is("share")) {
    tensord_share_options options = TENSORD_SHARE_OPTIONS_INIT;
    char* ticket = NULL;
    options.claims = 2;
    TRY(tensord_client_share(client, last.value, &options, &ticket));
    printf("%s", ticket);
    tensord_free(ticket);
    return TENSORD_OK;
  }
  TRY(obey_quietly(name));
  printf("ok");
  return TENSORD_OK;
}

int main(int argc, char** argv) {
  tensord_connect_options options = TENSORD_CONNECT_OPTIONS_INIT;
  char line[4096];
  options.socket = argv[argc - 1];
  if (tensord_connect(&options, &client) != TENSORD_OK) return 1;
  while (fgets(line, sizeof line, stdin) != NULL) {
    words[word_count = 0] = strtok(line, " \n");
    while (word_count < 4 && words[word_count] != NULL) words[++word_count] = strtok(NULL, " \n");
    const tensord_code code = obey(words[1]);
    if (code != TENSORD_OK) printf("error %s: %s", tensord_code_to_string(code), tensord_last_error());
    tensord_value_close(made);
    made = NULL;
    if (puts("") < 0 || fflush(stdout) != 0) return 1;
  }
  return 0;
}
