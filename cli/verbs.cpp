#include "cli/verbs.hpp"

#include <tensord/client.hpp>

#include <algorithm>

#include "base/fail.hpp"
#include "cli/daemon_socket.hpp"
#include "cli/doctor.hpp"
#include "cli/output.hpp"
#include "cli/processes.hpp"
#include "cli/progress.hpp"
#include "cli/stop.hpp"
#include "cli/top.hpp"
#include "cli/traffic.hpp"

namespace tensord::cli {
namespace {

std::vector<TensorInfo> entries_of(const Value& value) {
  std::vector<TensorInfo> entries;
  const auto add = [&entries](const std::string& key, const Tensor& tensor) {
    entries.push_back({key, tensor.dtype(), tensor.shape().to_vector(), tensor.nbytes()});
  };
  if (value.is_bundle()) {
    for (const auto& [key, tensor] : value.bundle()) add(key, tensor);
  } else {
    add("", value.tensor());
  }
  return entries;
}

Shown show(const Client& client, const std::string& name) {
  // The three answers may be about different revisions. Of a name that never rests, a mixed picture is better than
  // none.
  constexpr int kAttempts = 10;
  ProcessFinder finder(client);
  for (int attempt = 1;; ++attempt) {
    NameDetails info = client.details(name);
    Clients holders = finder.group(client.clients(name));
    // Looking must not bring it back, which would evict others.
    if (!info.resident) return {std::move(info), {}, {}, {}};
    Value value;
    try {
      value = client.peek(name);
    } catch (const Error& error) {
      // Its GPU is not visible here.
      if (error.code() != Code::unsupported) throw;
      return {std::move(info), {}, {}, std::move(holders)};
    }
    if (value.revision() == info.revision || attempt == kAttempts) {
      return {std::move(info), value.meta(), entries_of(value), std::move(holders)};
    }
  }
}

Clients list_clients(const Client& client) { return ProcessFinder(client).group(client.clients()); }

std::vector<HoldingInfo> list_holdings(const Client& client, std::int32_t pid) {
  std::vector<HoldingInfo> holdings = client.holdings(pid);
  if (holdings.empty() && std::ranges::count(client.clients(), pid, &ClientInfo::pid) == 0)
    fail(Code::not_found, "no client that you may see has the pid ", pid, "; tensorctl clients lists them");
  return holdings;
}

Transfer describe_transfer(Transfer::Direction direction, const Arguments& arguments, const Value& value) {
  return {.direction = direction,
          .name = arguments.name,
          .file = arguments.file,
          .revision = value.revision(),
          .tensors = value.is_bundle() ? value.bundle().size() : 1,
          .nbytes = value.is_bundle() ? value.bundle().nbytes() : value.tensor().nbytes()};
}

Transfer put(const Client& client, const Arguments& arguments) {
  ProgressBar bar;
  const LoadOptions options{.reload = true,
                            .placement = {.pool = arguments.pool},
                            .progress = [&bar](std::uint64_t done, std::uint64_t total) { bar.update(done, total); },
                            .ttl = arguments.ttl,
                            .evictable = arguments.evictable};
  const Persist persist{arguments.persist};
  const Value value = arguments.dtype
                          ? client.load_as(arguments.name, arguments.file, *arguments.dtype, options, persist)
                          : client.load(arguments.name, arguments.file, options, persist);
  return describe_transfer(Transfer::Direction::stored, arguments, value);
}

Transfer get(const Client& client, const Arguments& arguments) {
  const Value value = client.get(arguments.name, {.timeout = arguments.timeout});
  save(value, arguments.file);
  return describe_transfer(Transfer::Direction::saved, arguments, value);
}

Outcome remove(const Client& client, const Arguments& arguments) {
  std::vector<std::string> names = arguments.names;
  if (!arguments.prefix.empty()) std::ranges::copy(client.names(arguments.prefix), std::back_inserter(names));
  Removed removed;
  std::vector<std::string> failures;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const std::string& name = names[index];
    try {
      client.remove(name);
      removed.names.push_back(name);
    } catch (const Error& error) {
      // One that was only listed may have gone by itself since.
      if (index < arguments.names.size() || error.code() != Code::not_found) failures.emplace_back(error.what());
      if (error.code() == Code::unavailable) break;
    }
  }
  return {std::move(removed), std::move(failures)};
}

// It prints as it goes, until nobody reads that.
void watch(const Client& client, const Arguments& arguments) {
  const Watch names = client.watch(arguments.prefix);
  for (bool is_read = true; is_read;) {
    const NameEvent event = names.recv();
    is_read = print(arguments.json ? to_json(event) : to_text(event));
  }
}

Outcome doctor(const std::string& socket) {
  std::vector<Finding> findings = examine(socket);
  std::vector<std::string> failures;
  for (const Finding& finding : findings) {
    if (finding.verdict == Finding::Verdict::failed) failures.push_back(cat("the ", finding.check, " check failed"));
  }
  return {std::move(findings), std::move(failures)};
}

}  // namespace

Outcome perform(const Arguments& arguments) {
  // Only to store something, or to wait for it, is it worth starting the user's own daemon.
  const bool starts = arguments.verb == Verb::put || arguments.verb == Verb::watch ||
                      (arguments.verb == Verb::get && arguments.timeout > Seconds(0));
  const bool is_about_names =
      std::ranges::count(std::array{Verb::ls, Verb::show, Verb::get, Verb::rm}, arguments.verb) != 0;
  const auto client = [&] {
    return starts           ? connect({.socket = arguments.socket})
           : is_about_names ? connect_to_names(arguments.socket)
                            : connect_to_running(arguments.socket);
  };
  switch (arguments.verb) {
    case Verb::status: return {client().status()};
    case Verb::pools: return {client().pools()};
    case Verb::ls: return {client().list_details(arguments.prefix)};
    case Verb::watch: watch(client(), arguments); return {};
    case Verb::show: return {show(client(), arguments.name)};
    case Verb::clients:
      return {arguments.pid != 0 ? Report(list_holdings(client(), arguments.pid)) : Report(list_clients(client()))};
    case Verb::channels: return {measure_traffic(client(), arguments.interval)};
    case Verb::top: return {take_overview(arguments)};
    case Verb::put: return {put(client(), arguments)};
    case Verb::get: return {get(client(), arguments)};
    case Verb::rm: return remove(client(), arguments);
    case Verb::trim: return {Trimmed{client().trim(arguments.pool)}};
    case Verb::metrics: return {Metrics{client().metrics()}};
    case Verb::stop: return {stop_daemon(arguments.socket, arguments.force)};
    case Verb::doctor: return doctor(arguments.socket);
  }
  __builtin_unreachable();
}

}  // namespace tensord::cli
