// Errors, numbers and options as they cross between C and C++.

#include "capi/boundary.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstring>

#include "base/text.hpp"

namespace tensord::capi {
namespace {

// Not a std::string: it must work when the heap is full, and in handlers that run after a thread's destructors.
thread_local char last_error[4096];
thread_local std::uint64_t failure_count = 0;

tensord_code record(tensord_code code, std::string_view message) {
  std::size_t length = std::min(message.size(), sizeof last_error - 1);
  const auto inside_a_character = [&] { return length < message.size() && (message[length] & 0xc0) == 0x80; };
  while (length > 0 && inside_a_character()) --length;
  last_error[message.copy(last_error, length)] = '\0';
  ++failure_count;
  return code;
}

// The defaults, overwritten by as many fields as the caller's release of the header had. No options struct may end in
// padding, because a later field would lie in it.
template <class Options>
Options complete(const Options* given, Options defaults, const char* type, const char* macro) {
  if (given == nullptr) return defaults;
  const std::size_t size = given->struct_size;
  if (size == 0 || size % alignof(Options) != 0) {
    fail(Code::invalid_argument, "the ", type, " has a struct_size of ", size, "; start it from ", macro);
  }
  if (size > sizeof(Options)) {
    fail(Code::unsupported, "the ", type, " is larger than libtensord ", version(), " knows; start it from ", macro,
         ", or upgrade the library to the header's release");
  }
  std::memcpy(&defaults, given, size);
  return defaults;
}
#define COMPLETE(given, type, init) complete<type>(given, init, #type, #init)

bool is_dtype(tensord_dtype dtype) { return dtype >= TENSORD_BOOL && dtype <= TENSORD_UINT4; }
bool is_memory(tensord_memory memory) { return memory >= TENSORD_SHM && memory <= TENSORD_AUTO; }

Meta meta_of(const tensord_meta_entry* entries, std::size_t count) {
  Meta meta;
  for (const auto& [key, value] : array_of(entries, count, "the meta")) {
    if (!meta.emplace(need(key, "a key of the meta"), need(value, "a value of the meta")).second) {
      fail(Code::invalid_argument, "the meta key ", quote(key), " is given twice");
    }
  }
  return meta;
}

std::optional<std::uint32_t> unless_zero(std::uint32_t count) {
  return count != 0 ? std::optional(count) : std::nullopt;
}

}  // namespace

tensord_code current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return record(static_cast<tensord_code>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return record(TENSORD_OUT_OF_MEMORY, "the process is out of memory");
  } catch (const std::exception& error) {
    return record(TENSORD_SYSTEM, error.what());
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    // The thread is exiting, and glibc aborts the process if that is stopped.
    throw;
#endif
  } catch (...) {
    return record(TENSORD_SYSTEM, "a callback threw an exception of an unknown type");
  }
}

std::uint64_t failures() { return failure_count; }

DType to_dtype(tensord_dtype dtype) {
  if (!is_dtype(dtype)) fail(Code::invalid_argument, dtype, " is not a dtype; use a constant such as TENSORD_FLOAT32");
  return static_cast<DType>(dtype);
}

Placement from_c(const tensord_placement* given) {
  const auto options = COMPLETE(given, tensord_placement, TENSORD_PLACEMENT_INIT);
  if (options.memory != 0 && !is_memory(options.memory)) {
    fail(Code::invalid_argument, options.memory, " is not a memory kind; use 0 or a constant such as TENSORD_SHM");
  }
  return {.pool = or_empty(options.pool),
          .memory = options.memory != 0 ? std::optional(static_cast<Memory>(options.memory)) : std::nullopt,
          .device = or_empty(options.device),
          .stream = options.stream,
          .timeout = Seconds(options.timeout)};
}

ConnectOptions from_c(const tensord_connect_options* given) {
  const auto options = COMPLETE(given, tensord_connect_options, TENSORD_CONNECT_OPTIONS_INIT);
  return {.socket = or_empty(options.socket), .timeout = Seconds(options.timeout), .spin = Seconds(options.spin)};
}

WrapOptions from_c(const tensord_wrap_options* given, std::size_t rank) {
  const auto options = COMPLETE(given, tensord_wrap_options, TENSORD_WRAP_OPTIONS_INIT);
  WrapOptions result{.writable = options.writable};
  if (options.strides != nullptr) result.strides = Dims(options.strides, rank).to_vector();
  if (options.deleter != nullptr)
    result.deleter = [deleter = options.deleter, context = options.context] { deleter(context); };
  return result;
}

ImportOptions from_c(const tensord_import_options* given) {
  const auto options = COMPLETE(given, tensord_import_options, TENSORD_IMPORT_OPTIONS_INIT);
  ImportOptions result{shape_of(options.shape, options.rank).to_vector(), to_dtype(options.dtype),
                       or_empty(options.pool)};
  if (options.on_release != nullptr)
    result.on_release = [on_release = options.on_release, context = options.context] { on_release(context); };
  return result;
}

PutOptions from_c(const tensord_put_options* given) {
  const auto options = COMPLETE(given, tensord_put_options, TENSORD_PUT_OPTIONS_INIT);
  return {.meta = meta_of(options.meta, options.meta_count),
          .replace = options.replace,
          .writable = options.writable,
          .placement = from_c(options.placement),
          .ttl = Seconds(options.ttl),
          .evictable = options.evictable};
}

PatchOptions from_c(const tensord_patch_options* given) {
  const auto options = COMPLETE(given, tensord_patch_options, TENSORD_PATCH_OPTIONS_INIT);
  return {.meta = meta_of(options.meta, options.meta_count),
          .if_revision = options.if_revision != nullptr ? std::optional(*options.if_revision) : std::nullopt,
          .timeout = Seconds(options.timeout),
          .stream = options.stream};
}

GetOptions from_c(const tensord_get_options* given) {
  const auto options = COMPLETE(given, tensord_get_options, TENSORD_GET_OPTIONS_INIT);
  return {.timeout = Seconds(options.timeout), .newer_than = options.newer_than, .writable = options.writable};
}

GetOrPutOptions from_c(const tensord_get_or_put_options* given) {
  const auto options = COMPLETE(given, tensord_get_or_put_options, TENSORD_GET_OR_PUT_OPTIONS_INIT);
  return {.timeout = Seconds(options.timeout), .put = from_c(options.put), .newer_than = options.newer_than};
}

LoadOptions from_c(const tensord_load_options* given) {
  const auto options = COMPLETE(given, tensord_load_options, TENSORD_LOAD_OPTIONS_INIT);
  if (options.if_different < TENSORD_IF_DIFFERENT_ERROR || options.if_different > TENSORD_IF_DIFFERENT_REPLACE) {
    fail(Code::invalid_argument, "if_different is ", options.if_different, "; use a TENSORD_IF_DIFFERENT_ constant");
  }
  LoadOptions result{.if_different = static_cast<IfDifferent>(options.if_different),
                     .reload = options.reload,
                     .timeout = Seconds(options.timeout),
                     .placement = from_c(options.placement),
                     .ttl = Seconds(options.ttl),
                     .evictable = options.evictable};
  if (options.progress != nullptr) {
    result.progress = [options](std::uint64_t done, std::uint64_t total) {
      call_back("progress", [&] { return options.progress(options.context, done, total); });
    };
  }
  return result;
}

ShareOptions from_c(const tensord_share_options* given) {
  const auto options = COMPLETE(given, tensord_share_options, TENSORD_SHARE_OPTIONS_INIT);
  return {.ttl = Seconds(options.ttl), .claims = options.claims, .placement = from_c(options.placement)};
}

SenderOptions from_c(const tensord_sender_options* given) {
  const auto options = COMPLETE(given, tensord_sender_options, TENSORD_SENDER_OPTIONS_INIT);
  return {options.min_receivers, unless_zero(options.max_held), Seconds(options.spin)};
}

ReceiverOptions from_c(const tensord_receiver_options* given) {
  const auto options = COMPLETE(given, tensord_receiver_options, TENSORD_RECEIVER_OPTIONS_INIT);
  if (options.policy != TENSORD_POLICY_BLOCK && options.policy != TENSORD_POLICY_LATEST) {
    fail(Code::invalid_argument, "policy is ", options.policy, "; use a TENSORD_POLICY_ constant");
  }
  return {static_cast<Policy>(options.policy), unless_zero(options.depth), options.until_closed, Seconds(options.spin)};
}

SendOptions from_c(const tensord_send_options* given) {
  const auto options = COMPLETE(given, tensord_send_options, TENSORD_SEND_OPTIONS_INIT);
  return {meta_of(options.meta, options.meta_count), Seconds(options.timeout), from_c(options.placement)};
}

}  // namespace tensord::capi

using namespace tensord;
using namespace tensord::capi;

const char* tensord_last_error() { return last_error; }

// NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): these views are of whole string literals.
const char* tensord_version() { return version().data(); }

const char* tensord_code_to_string(tensord_code code) {
  return code == TENSORD_OK ? "ok" : to_string(static_cast<Code>(code)).data();
}

const char* tensord_dtype_to_string(tensord_dtype dtype) {
  return is_dtype(dtype) ? to_string(static_cast<DType>(dtype)).data() : "unknown";
}

const char* tensord_memory_to_string(tensord_memory memory) {
  return is_memory(memory) ? to_string(static_cast<Memory>(memory)).data() : "unknown";
}
// NOLINTEND(bugprone-suspicious-stringview-data-usage)

tensord_code tensord_parse_dtype(const char* name, tensord_dtype* dtype) {
  return produce(dtype, [&] { return static_cast<tensord_dtype>(parse_dtype(need(name, "the name"))); });
}

tensord_code tensord_parse_memory(const char* name, tensord_memory* memory) {
  return produce(memory, [&] { return static_cast<tensord_memory>(parse_memory(need(name, "the name"))); });
}

tensord_code tensord_bits_of(tensord_dtype dtype, uint32_t* bits) {
  return produce(bits, [&] { return bits_of(to_dtype(dtype)); });
}
