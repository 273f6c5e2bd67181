// Values that one process makes while the others wait: get_or_put and load.

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "connection/client_state.hpp"
#include "formats/checkpoint.hpp"
#include "storage/outgoing.hpp"
#include "storage/placement.hpp"
#include "storage/retention.hpp"
#include "storage/streams.hpp"
#include "storage/value_codec.hpp"
#include "wire/limits.hpp"

namespace tensord {
namespace {

using detail::ClientState;
using detail::Response;
using detail::Session;

// Gets a revision above `newer_than`. If there is none, `publish` runs in one process at a time until there is. It gets
// the request to put with, and returns whether that succeeded.
Value get_or_publish(ClientState& client, wire::Put request, std::uint64_t newer_than, Nanos deadline,
                     wire::Annotations* annotations, const std::function<bool(const wire::Put&)>& publish) {
  const std::string_view name = request.name;
  wire::check_name(name);
  request.conditional = true;
  request.replace_up_to = newer_than;
  // What this thread is making. Asking for one of them again without a timeout would wait for ever.
  struct Making {
    std::string socket;
    std::string_view name;
    const Making* outer;
  };
  thread_local const Making* innermost = nullptr;
  const Making making{client.session().socket(), name, innermost};
  for (const Making* outer = innermost; outer != nullptr && deadline == kNever; outer = outer->outer) {
    if (outer->name != name || outer->socket != making.socket) continue;
    fail(Code::invalid_argument, "making ", quote(name),
         " asks for that same name; load or make its parts under other names");
  }
  innermost = &making;
  const AtExit done([&] { innermost = making.outer; });

  for (int published = 0;;) {
    Session& session = client.session();
    Response response = session.call(
        wire::Get{std::string(name), newer_than, time_until(deadline, monotonic_now()), request.writable, true});
    if (!std::holds_alternative<wire::Elected>(response.reply.result))
      return receive_value(session, response, annotations);

    AtExit resign([&] { session.resign(name); });
    if (constexpr int kAttempts = 3; published == kAttempts && (request.ttl != 0 || request.evictable)) {
      fail(Code::not_found, "the name ", quote(name),
           " keeps expiring or being evicted before it can be got; give it a longer ttl or more room");
    }
    // What someone puts meanwhile without being elected stays. A put that succeeds ends the election by itself.
    if (!publish(request)) continue;
    resign.dismiss();
    ++published;
  }
}

bool put_unless_overtaken(Session& session, const wire::Put& request, const Value& value,
                          const wire::Annotations& annotations, const Placement& placement) {
  try {
    detail::put(session, request, value, annotations, placement);
    return true;
  } catch (const Error& error) {
    if (error.code() != Code::already_exists) throw;
    return false;
  }
}

// Training tools store megabytes of text in a checkpoint's metadata. The longest entries are left out until it fits.
Meta meta_that_fits(const Meta& meta) {
  std::multimap<std::size_t, const Meta::value_type*> by_size;
  for (const auto& entry : meta) by_size.emplace(entry.first.size() + entry.second.size(), &entry);
  Meta kept;
  std::size_t bytes = 0;
  for (const auto& [size, entry] : by_size) {
    if ((bytes += size) > wire::kMaxMetaBytes) break;
    kept.insert(*entry);
  }
  return kept;
}

void read_into(const detail::Storage& buffer, const formats::Checkpoint& checkpoint,
               const formats::Checkpoint::Progress& progress) {
  detail::Gpu* gpu = buffer.gpu();
  if (gpu == nullptr) {
    const detail::CpuAccess access(buffer, true);
    return checkpoint.read_into(buffer.data(), progress);
  }
  static_assert(formats::Checkpoint::kLongestPiece <= detail::Gpu::kStagingBytes);
  const detail::Stream stream = own_stream(buffer);
  gpu->require_running(stream);
  checkpoint.read_in_pieces(
      [&](ByteRange range, const auto& fill) { gpu->upload(buffer.data() + range.begin, range.size(), fill, stream); },
      progress);
}

// The device of a value that is not on the one that is asked for, or nothing.
std::string other_device(const Value& value, const Placement& placement) {
  if (placement.device.empty() && placement.memory != Memory::cuda) return "";
  if (value.is_bundle() && value.bundle().empty()) return "";
  const Tensor first = value.is_bundle() ? value.bundle().begin()->second : value.tensor();
  const Placement device{.device = placement.device.empty() ? "cuda" : placement.device};
  return satisfies(*detail::state_of(first).storage, device) ? "" : first.device();
}

bool read_and_put(Session& session, const wire::Put& request, const formats::Checkpoint& checkpoint,
                  const LoadOptions& options) {
  const detail::StorageRef buffer = detail::allocate_shared(session, options.placement, checkpoint.buffer_size());
  read_into(*buffer, checkpoint, [&](std::uint64_t done, std::uint64_t total) {
    check_interrupt();
    if (options.progress) options.progress(done, total);
  });
  std::vector<Bundle::Entry> entries;
  entries.reserve(checkpoint.tensors().size());
  for (const formats::StoredTensor& stored : checkpoint.tensors()) {
    entries.emplace_back(stored.key,
                         detail::make_tensor({buffer, stored.layout, static_cast<std::uint32_t>(entries.size())}));
  }
  const Value value = checkpoint.is_bundle() ? Value(detail::TensorAccess::bundle_of_distinct(std::move(entries)))
                                             : Value(entries.front().second);
  return put_unless_overtaken(
      session, request, value,
      {meta_that_fits(checkpoint.meta()), checkpoint.path(), checkpoint.real_path(), checkpoint.fingerprint()},
      options.placement);
}

}  // namespace

Value Client::get_or_put(std::string_view name, const std::function<Value()>& make,
                         const GetOrPutOptions& options) const {
  ClientState& client = ClientState::of(*this);
  const Nanos deadline = later_by(monotonic_now(), from_seconds(options.timeout.count()));
  return get_or_publish(client, detail::put_request(name, options.put, options.put.writable), options.newer_than,
                        deadline, nullptr, [&](const wire::Put& request) {
                          const Value value = make();
                          return put_unless_overtaken(client.session(), request, value, {.meta = options.put.meta},
                                                      options.put.placement);
                        });
}

Value Client::load(std::string_view name, const std::string& path, const LoadOptions& options) const {
  ClientState& client = ClientState::of(*this);
  wire::check_name(name);
  const Nanos deadline = later_by(monotonic_now(), from_seconds(options.timeout.count()));
  const wire::Put unconditional = detail::put_request(name, options, false);
  formats::Checkpoint checkpoint(path);
  bool published = false;
  const auto publish = [&](const wire::Put& request) {
    published = read_and_put(client.session(), request, checkpoint, options);
    return published;
  };
  if (options.reload) publish(unconditional);

  for (std::uint64_t outdated = 0;;) {
    wire::Annotations source;
    Value value = get_or_publish(client, unconditional, outdated, deadline, &source, publish);
    if (const std::string device = other_device(value, options.placement); !device.empty()) {
      if (published || options.if_different == IfDifferent::keep) return value;
      if (options.if_different == IfDifferent::error) {
        fail(Code::already_exists, "the name ", quote(name), " holds a value on ", device,
             ", which is not the device that was asked for; give each device a name of its own, or set if_different to "
             "keep or replace");
      }
      outdated = value.revision();
      continue;
    }
    if (source.fingerprint == checkpoint.fingerprint()) return value;
    const bool same_path = checkpoint.is_in_place_of(source.path, source.real_path);
    // Someone has replaced what this call put. Putting it again could go back and forth without end.
    if (published && (same_path || options.reload || options.if_different == IfDifferent::replace)) return value;
    if (!same_path && options.if_different == IfDifferent::keep) return value;
    if (!same_path && options.if_different == IfDifferent::error) {
      fail(Code::already_exists, "the name ", quote(name), " holds ",
           source.path.empty() ? "a value that was put" : quote(source.path), ", not ", quote(checkpoint.path()),
           "; choose another name, or set if_different to keep or replace");
    }
    // The files may have changed while this call waited, and it may be the name that is up to date.
    checkpoint = formats::Checkpoint(path);
    if (source.fingerprint == checkpoint.fingerprint()) return value;
    outdated = value.revision();
  }
}

}  // namespace tensord
