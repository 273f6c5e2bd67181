// Values that one process makes while the others wait: get_or_put and load.

#include "load/load.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "buffers/placement.hpp"
#include "connection/time_limit.hpp"
#include "devices/streams.hpp"
#include "formats/checkpoint.hpp"
#include "load/making.hpp"
#include "memory/mappers.hpp"
#include "session/client_state.hpp"
#include "tensor/convert.hpp"
#include "values/outgoing.hpp"
#include "values/retention.hpp"
#include "values/value_codec.hpp"
#include "wire/limits.hpp"

namespace tensord {
namespace {

using detail::ClientState;
using detail::Response;
using detail::Session;

// 0 for a timeout of 0.
Nanos deadline_after(Seconds timeout) {
  const Nanos duration = from_seconds(timeout.count());
  return duration == 0 ? 0 : later_by(monotonic_now(), duration);
}

// Gets a revision above `newer_than`. If there is none, `publish` runs in one process at a time until there is. It gets
// the request to put with, and returns whether that succeeded.
Value get_or_publish(ClientState& client, wire::Put request, std::uint64_t newer_than, Nanos deadline,
                     wire::Annotations* annotations, const std::function<bool(const wire::Put&)>& publish) {
  const std::string_view name = request.name;
  wire::check_name(name);
  request.conditional = true;
  request.replace_up_to = newer_than;
  // A timeout that has run out meanwhile is not one of 0.
  const Nanos grace = deadline != 0 ? detail::kGrace : detail::kPatience;
  const detail::Making making(client.socket(), name, deadline == kNever);

  for (int published = 0;;) {
    const Nanos timeout = time_until(deadline, monotonic_now());
    std::optional<detail::TimeLimit> limit(std::in_place, timeout, grace);
    Session& session = client.session();
    require_support(session, request);
    Response response = session.call(wire::Get{std::string(name), newer_than, timeout, request.writable, true});
    if (!std::holds_alternative<wire::Elected>(response.reply.result))
      return receive_value(session, response, annotations);

    limit.reset();
    AtExit resign([&] { session.connection().notify(wire::Resign{std::string(name)}); });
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
  detail::Device* device = buffer.device();
  if (device == nullptr) {
    const detail::CpuAccess access(buffer, true);
    return checkpoint.read_into(buffer.data(), progress);
  }
  static_assert(formats::Checkpoint::kLongestPiece <= detail::Device::kStagingBytes);
  const detail::Stream stream = own_stream(buffer);
  device->require_running(stream);
  checkpoint.read_in_pieces(
      [&](ByteRange range, const auto& fill) {
        device->upload(buffer.data() + range.begin, range.size(), fill, stream);
      },
      progress);
}

// The device of a value that is not on the one that is asked for, or nothing.
std::string other_device(const Value& value, const Placement& placement) {
  if (placement.device.empty() && !(placement.memory && memory::devices_for(*placement.memory) != nullptr)) return "";
  if (value.is_bundle() && value.bundle().empty()) return "";
  const Tensor first = value.is_bundle() ? value.bundle().begin()->second : value.tensor();
  const Placement device{.device =
                             placement.device.empty() ? std::string(to_string(*placement.memory)) : placement.device};
  return satisfies(*detail::state_of(first).storage, device) ? "" : first.device();
}

wire::Annotations annotations_for(const formats::Origin& origin, Meta meta = {}) {
  return {std::move(meta), origin.path(), origin.real_path(), origin.fingerprint()};
}

bool read_and_put(Session& session, const wire::Put& request, const formats::Checkpoint& checkpoint,
                  const LoadOptions& options) {
  const detail::StorageRef buffer = detail::allocate_shared(session, options.placement, checkpoint.buffer_size());
  // A task's callback could let another task have the stack that the reading threads use, so its reports are theirs.
  std::optional<std::pair<std::uint64_t, std::uint64_t>> unreported;
  const bool has_helpers = checkpoint.may_start_threads();
  read_into(*buffer, checkpoint, [&](std::uint64_t done, std::uint64_t total) {
    check_interrupt();
    unreported.reset();
    if (call_context().scheduler != nullptr && has_helpers && done > 0) unreported.emplace(done, total);
    if (options.progress && !unreported) options.progress(done, total);
  });
  if (options.progress && unreported) options.progress(unreported->first, unreported->second);
  std::vector<Bundle::Entry> entries;
  entries.reserve(checkpoint.tensors().size());
  for (const formats::StoredTensor& stored : checkpoint.tensors()) {
    entries.emplace_back(stored.key,
                         detail::make_tensor({buffer, stored.layout, static_cast<std::uint32_t>(entries.size())}));
  }
  const Value value = checkpoint.is_bundle() ? Value(detail::TensorAccess::bundle_of_distinct(std::move(entries)))
                                             : Value(entries.front().second);
  return put_unless_overtaken(session, request, value,
                              annotations_for(checkpoint.origin(), meta_that_fits(checkpoint.meta())),
                              options.placement);
}

formats::Origin origin_of(const detail::ForeignFiles& files) {
  formats::Origin origin(formats::InputFile(files.paths.at(0)), false, files.dtype);
  for (const std::string& path : files.paths) origin.add(formats::InputFile(path).stamp());
  if (files.dtype) origin.note_conversion();
  return origin;
}

// `examine` looks at the files as they are now, and `read` publishes them as they were then.
Value get_or_load(ClientState& client, const wire::Put& unconditional, const LoadOptions& options,
                  const std::function<formats::Origin()>& examine, const std::function<bool(const wire::Put&)>& read,
                  wire::Annotations& source) {
  const std::string& name = unconditional.name;
  wire::check_name(name);
  require_support(client.session(), unconditional);
  const Nanos deadline = deadline_after(options.timeout);
  formats::Origin origin = examine();
  bool published = false;
  const auto publish = [&](const wire::Put& request) {
    published = read(request);
    return published;
  };
  if (options.reload) publish(unconditional);

  for (std::uint64_t outdated = 0;;) {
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
    if (source.fingerprint == origin.fingerprint()) return value;
    const bool same_path = origin.is_in_place_of(source.path, source.real_path);
    // Someone has replaced what this call put. Putting it again could go back and forth without end.
    if (published && (same_path || options.reload || options.if_different == IfDifferent::replace)) return value;
    if (!same_path && options.if_different == IfDifferent::keep) return value;
    if (!same_path && options.if_different == IfDifferent::error) {
      fail(Code::already_exists, "the name ", quote(name), " holds ",
           source.path.empty() ? "a value that was put" : quote(source.path), ", not ", quote(origin.path()),
           "; choose another name, or set if_different to keep or replace");
    }
    // The files may have changed while this call waited, and it may be the name that is up to date.
    origin = examine();
    if (source.fingerprint == origin.fingerprint()) return value;
    outdated = value.revision();
  }
}

// The value that `obtain` gives may have been put by someone who did not ask for it to persist.
Value made_persistent(ClientState& client, const wire::Put& request, const std::function<Value()>& obtain) {
  constexpr int kAttempts = 10;
  for (int attempt = 1;; ++attempt) {
    Value value = obtain();
    if (!request.persist) return value;
    Response response = client.session().call(wire::Persist{request.name, value.revision()});
    if (response.failed_with(Code::not_found) && attempt < kAttempts) continue;
    response.as<wire::Done>();
    return value;
  }
}

}  // namespace

Value detail::load(ClientState& client, std::string_view name, const std::string& path, std::optional<DType> dtype,
                   const LoadOptions& options, Persist persist, wire::Annotations& source) {
  const wire::Put unconditional = detail::put_request(name, options, false, persist);
  std::optional<formats::Checkpoint> checkpoint;
  const auto examine = [&] { return checkpoint.emplace(path, dtype).origin(); };
  const auto read = [&](const wire::Put& request) {
    return read_and_put(client.session(), request, *checkpoint, options);
  };
  return made_persistent(client, unconditional,
                         [&] { return get_or_load(client, unconditional, options, examine, read, source); });
}

Value detail::load_foreign(ClientState& client, std::string_view name, const ForeignFiles& files,
                           const LoadOptions& options, Persist persist, wire::Annotations& source) {
  if (files.dtype) require_convertible(*files.dtype);
  const wire::Put unconditional = put_request(name, options, false, persist);
  formats::Origin origin;
  const auto examine = [&] { return origin = origin_of(files); };
  const auto read = [&](const wire::Put& request) {
    const Value value = files.read();
    if (origin_of(files).fingerprint() != origin.fingerprint())
      formats::fail_load(Code::changed, files.paths.front(), "it changed while it was read; try again");
    return put_unless_overtaken(client.session(), request, value, annotations_for(origin), options.placement);
  };
  return made_persistent(client, unconditional,
                         [&] { return get_or_load(client, unconditional, options, examine, read, source); });
}

Value detail::get_or_put(ClientState& client, std::string_view name, const std::function<Value()>& make,
                         const GetOrPutOptions& options, Persist persist, const std::string& fingerprint,
                         wire::Annotations& source) {
  const Nanos deadline = deadline_after(options.timeout);
  const wire::Put unconditional = put_request(name, options.put, options.put.writable, persist);
  const auto publish = [&](const wire::Put& request) {
    const Value value = make();
    return put_unless_overtaken(client.session(), request, value,
                                {.meta = options.put.meta, .fingerprint = fingerprint}, options.put.placement);
  };
  return made_persistent(client, unconditional, [&] {
    return get_or_publish(client, unconditional, options.newer_than, deadline, &source, publish);
  });
}

Value Client::get_or_put(std::string_view name, const std::function<Value()>& make,
                         const GetOrPutOptions& options) const {
  return get_or_put(name, make, options, Persist::no);
}

Value Client::get_or_put(std::string_view name, const std::function<Value()>& make, const GetOrPutOptions& options,
                         Persist persist) const {
  wire::Annotations source;
  return detail::get_or_put(ClientState::of(*this), name, make, options, persist, "", source);
}

Value Client::load(std::string_view name, const std::string& path, const LoadOptions& options) const {
  return load(name, path, options, Persist::no);
}

Value Client::load(std::string_view name, const std::string& path, const LoadOptions& options, Persist persist) const {
  wire::Annotations source;
  return detail::load(ClientState::of(*this), name, path, {}, options, persist, source);
}

Value Client::load_as(std::string_view name, const std::string& path, DType dtype, const LoadOptions& options,
                      Persist persist) const {
  wire::Annotations source;
  return detail::load(ClientState::of(*this), name, path, dtype, options, persist, source);
}

}  // namespace tensord
