#include "cli/doctor.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "cli/daemon_socket.hpp"
#include "wire/socket.hpp"

namespace tensord::cli {
namespace {

using Verdict = Finding::Verdict;
using Samples = std::vector<Metrics::Sample>;

// Why nothing can be reached at the socket, or nothing if something can.
std::optional<Finding> check_path(const DaemonSocket& socket) {
  if (socket.on_demand) {
    return Finding{"socket", Verdict::absent,
                   cat("no daemon is running; connect() starts your own at ", quote(socket.path)),
                   "to share one between users, run systemctl enable --now tensord.socket"};
  }
  // A full queue means a daemon that does not answer, which the next check finds.
  if (wire::connect_at_once(socket.path) || errno == EAGAIN) return std::nullopt;
  const int error = errno;
  const std::string path = quote(socket.path);
  if (!wire::nobody_listens(error)) {
    return Finding{"socket", Verdict::failed, cat("cannot connect to ", path, ": ", describe_errno(error)),
                   "give this user the right to write the socket and to enter each folder above it"};
  }
  struct stat file {};
  if (::stat(socket.path.c_str(), &file) != 0) {
    return Finding{
        "socket", Verdict::failed, cat(path, " does not exist"),
        "start tensord --socket PATH, correct --socket or TENSORD_SOCKET, or in a container mount the socket's folder"};
  }
  if (!S_ISSOCK(file.st_mode)) {
    return Finding{"socket", Verdict::failed, cat(path, " is not a socket"),
                   "give the path of the socket itself, which usually ends in tensord.sock"};
  }
  return Finding{
      "socket", Verdict::failed, cat("nobody listens at ", path),
      "start the daemon again; in a container, mount the socket's folder and not the socket, which is replaced"};
}

// A request that can never fit is refused for its size only if the right is there, and takes or evicts nothing.
bool may_write(const Client& client, const PoolInfo& pool) {
  try {
    static_cast<void>(client.empty({static_cast<std::int64_t>(kMaxBytes)}, DType::uint8, {.pool = pool.name}));
    return true;
  } catch (const Error& error) {
    return error.code() == Code::out_of_memory;
  }
}

bool is_removed(const PoolInfo& pool) { return pool.capacity_bytes == 0; }

Finding check_rights(const Client& client, const std::vector<PoolInfo>& pools) {
  std::string written;
  std::string read;
  for (const PoolInfo& pool : pools) {
    if (is_removed(pool)) continue;
    std::string& list = may_write(client, pool) ? written : read;
    list += cat(list.empty() ? "" : ", ", quote(pool.name));
  }
  const std::string user = cat("user ", ::geteuid());
  if (written.empty()) {
    return {"rights", Verdict::absent, cat(user, " may only read ", read),
            "to allocate and publish, add it to a pool's writers and send the daemon SIGHUP"};
  }
  return {"rights", Verdict::ok, cat(user, " may write ", written, read.empty() ? "" : " and read ", read)};
}

std::optional<std::uint64_t> value_of(const Samples& samples, std::string_view name,
                                      const std::map<std::string, std::string>& labels = {}) {
  const auto found = std::ranges::find_if(
      samples, [&](const Metrics::Sample& sample) { return sample.name == name && sample.labels == labels; });
  return found == samples.end() ? std::nullopt : std::optional(found->value);
}

bool is_near(std::uint64_t usage, std::optional<std::uint64_t> limit) { return limit && usage >= *limit - *limit / 10; }

void check_limits(const Samples& samples, std::vector<Finding>& findings) {
  const std::size_t before = findings.size();
  const auto warn = [&](std::string what, std::string cure) {
    findings.push_back({"limits", Verdict::warning, std::move(what), std::move(cure)});
  };
  for (const Metrics::Sample& sample : samples) {
    auto labels = sample.labels;
    if (sample.name == "tensord_user_usage") {
      const auto limit = value_of(samples, "tensord_user_limit", labels);
      if (!is_near(sample.value, limit)) continue;
      warn(cat("user ", labels["uid"], " is at ", sample.value, " of its ", *limit, " ", labels["limit"]),
           cat("raise limits.", labels["limit"], " in the config and send the daemon SIGHUP"));
    } else if (sample.name == "tensord_pool_charged_bytes") {
      const std::string uid = labels.extract("uid").mapped();
      const auto quota = value_of(samples, "tensord_pool_quota_bytes", labels);
      if (!is_near(sample.value, quota)) continue;
      warn(cat("user ", uid, " is at ", format_bytes(sample.value), " of its quota of ", format_bytes(*quota),
               " in pool ", quote(labels["pool"])),
           "see tensorctl top for what it holds, or raise the pool's quota and send the daemon SIGHUP");
    }
  }
  const std::uint64_t descriptors = value_of(samples, "tensord_descriptors").value_or(0);
  const std::uint64_t budget = value_of(samples, "tensord_descriptors_limit").value_or(0);
  const std::string usage = cat("the daemon has ", descriptors, " of its ", budget, " descriptors in use");
  if (constexpr std::uint64_t kFew = 1024; budget < kFew || is_near(descriptors, budget)) {
    warn(usage, "raise its hard ulimit -n, or LimitNOFILE and FileDescriptorStoreMax (up to 10,000), and restart it");
  }
  if (findings.size() == before) findings.push_back({"limits", Verdict::ok, usage});
}

void check_memory(const std::vector<PoolInfo>& pools, const Samples& samples, std::vector<Finding>& findings) {
  const std::size_t before = findings.size();
  for (const PoolInfo& pool : pools) {
    if (is_removed(pool)) {
      findings.push_back(
          {"memory", Verdict::warning,
           cat("pool ", quote(pool.name), " is no longer in the config, and keeps ", format_bytes(pool.reserved_bytes)),
           "remove its names and end its holders, or put it back into the config and restart the daemon"});
    }
    if (is_removed(pool) || !is_near(pool.used_bytes, pool.capacity_bytes)) continue;
    findings.push_back({"memory", Verdict::warning,
                        cat("pool ", quote(pool.name), " has ", format_bytes(pool.used_bytes), " of its ",
                            format_bytes(pool.capacity_bytes), " in use"),
                        "see tensorctl top for who holds it, or raise its capacity and send the daemon SIGHUP"});
  }
  const std::optional<std::uint64_t> headroom = value_of(samples, "tensord_memory_headroom_bytes");
  if (!headroom) return;
  const std::string left =
      cat("the machine and the daemon's cgroup leave ", format_bytes(*headroom), " for new buffers");
  const auto starved = std::ranges::find_if(pools, [&](const PoolInfo& pool) {
    return pool.memory == Memory::shm && pool.capacity_bytes > pool.reserved_bytes + *headroom;
  });
  if (starved != pools.end()) {
    findings.push_back({"memory", Verdict::warning,
                        cat(left, ", so pool ", quote(starved->name), " cannot reach its capacity"),
                        "free memory, raise the cgroup's limit (MemoryMax), or lower the capacity"});
  }
  if (findings.size() == before) findings.push_back({"memory", Verdict::ok, left});
}

void check_service(const Status& status, const Samples& samples, std::vector<Finding>& findings) {
  if (status.version != version()) {
    findings.push_back({"daemon", Verdict::warning,
                        cat("it is version ", status.version, " and tensorctl is ", version()),
                        "if it has been upgraded, restart it"});
  }
  if (value_of(samples, "tensord_config_reload_failed") == 1U) {
    findings.push_back({"daemon", Verdict::warning,
                        "it refused its config at the last reload, and keeps the one before",
                        "its log has the reason; mend the file and send it SIGHUP"});
  }
  for (const Metrics::Sample& sample : samples) {
    if (sample.name != "tensord_disk_up" || sample.value != 0) continue;
    findings.push_back({"daemon", Verdict::warning,
                        cat("the disk of pool ", quote(sample.labels.at("pool")), " is not open or does not answer"),
                        "its log has the reason; it uses the disk again once that is mended"});
  }
  if (value_of(samples, "tensord_survives_restart") == 1U) {
    findings.push_back({"daemon", Verdict::ok, "its contents survive a crash or a restart"});
  } else {
    findings.push_back(
        {"daemon", Verdict::warning, "its contents end with its process", "start it without --no-keeper"});
  }
}

void check_daemon(const std::string& given, std::vector<Finding>& findings) {
  const DaemonSocket socket = find_socket(given);
  if (std::optional<Finding> problem = check_path(socket)) return findings.push_back(std::move(*problem));
  Client client;
  try {
    client = connect({.socket = socket.path});
  } catch (const Error& error) {
    if (error.code() != Code::permission_denied && error.code() != Code::out_of_memory) throw;
    const bool rights = error.code() == Code::permission_denied;
    findings.push_back({"socket", Verdict::ok, cat("a daemon listens at ", quote(socket.path))});
    return findings.push_back(
        {rights ? "rights" : "limits", Verdict::failed, error.what(),
         rights ? "send the daemon SIGHUP after changing its config; a new group counts from the next login"
                : "send the daemon SIGHUP after changing its config"});
  }
  const Status status = client.status();
  findings.push_back(
      {"socket", Verdict::ok, cat("tensord ", status.version, " serves ", quote(socket.path), " as pid ", status.pid)});
  const std::vector<PoolInfo> pools = client.pools();
  const Samples samples = Metrics{client.metrics()}.samples();
  check_service(status, samples, findings);
  findings.push_back(check_rights(client, pools));
  check_limits(samples, findings);
  check_memory(pools, samples, findings);
}

}  // namespace

std::vector<Finding> examine(const std::string& socket) {
  std::vector<Finding> findings;
  try {
    check_daemon(socket, findings);
  } catch (const Error& error) {
    findings.push_back({"socket", Verdict::failed, error.what(),
                        "check the path, that it is tensord that listens there, and its log"});
  }
  for (const auto check : {check_huge_pages, check_holes, check_heaps, check_gpus}) findings.push_back(check());
  return findings;
}

}  // namespace tensord::cli
