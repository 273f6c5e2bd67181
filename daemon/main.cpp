#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <csignal>
#include <iostream>

#include "base/at_exit.hpp"
#include "base/descriptors.hpp"
#include "base/option_values.hpp"
#include "base/text.hpp"
#include "base/version.hpp"
#include "daemon/common/log.hpp"
#include "daemon/server.hpp"
#include "daemon/supervisor/blame.hpp"
#include "daemon/supervisor/keeper.hpp"
#include "wire/socket_path.hpp"
#include "wire/state_folder.hpp"

namespace tensord::daemon {
namespace {

struct Arguments {
  std::string config;
  std::string socket;
  bool check_config = false;
  bool no_keeper = false;
  bool on_demand = false;
  bool skip_drivers = false;
  Nanos idle_exit = kNever;
  Nanos watchdog = 30 * kSecond;
};

Nanos parse_watchdog(const std::string& word) {
  const Nanos silence = parse_time_option("--watchdog", word, true).count();
  // A daemon that only waits for a core is silent for about that long.
  if (silence != 0 && silence < 100 * kMillisecond)
    throw CLI::ValidationError("--watchdog", "it must be at least 100ms, or 0 for none");
  return silence == 0 ? kNever : silence;
}

std::string choose_socket(const Arguments& arguments, const Config& config) {
  for (const std::string& path : {arguments.socket, config.socket, wire::socket_from_environment()}) {
    if (!path.empty()) return path;
  }
  return ::geteuid() == 0 && !arguments.config.empty() ? wire::kSystemSocket : wire::user_socket();
}

void describe(const Config& config, bool with_drivers) {
  for (const broker::PoolConfig& pool : checked_pools(config, with_drivers))
    std::cout << "pool " << pool.name << ": " << format_bytes(pool.capacity) << " of " << to_string(pool.memory)
              << "\n";
  std::cout << "the configuration is valid\n";
}

// Without that variable the driver would show the daemon another instance than its client's, or none.
bool names_mig_instance(const char* visible) {
  return visible != nullptr && std::string_view(visible).starts_with("MIG-");
}

// The process that a client started ends as soon as the socket listens, which tells the client so.
void detach() {
  const pid_t child = ::fork();
  if (child < 0) fail_errno("cannot detach");
  if (child > 0) ::_exit(0);
  ::setsid();
  if (::chdir("/") != 0) fail_errno("cannot change to /");
}

int run(const Arguments& arguments, char** command) {
  open_standard_streams(O_RDWR);
  Supervisor supervisor(!arguments.on_demand && !arguments.check_config);
  const bool detaches = arguments.on_demand && supervisor.keeper() == nullptr;
  // Whatever the client had open must not stay open as long as the daemon runs.
  if (detaches) close_all_but_standard_streams();
  // Nor must its choice of GPUs bind the clients that come later.
  if (detaches && !names_mig_instance(std::getenv("CUDA_VISIBLE_DEVICES"))) ::unsetenv("CUDA_VISIBLE_DEVICES");
  ConfigFile config_file(arguments.config, supervisor);
  std::string problem;
  const Config config = config_file.read_or_inherit(problem);
  if (arguments.check_config) {
    describe(config, !arguments.skip_drivers);
    return 0;
  }

  std::signal(SIGPIPE, SIG_IGN);
  Fd inherited = supervisor.take_listener();
  const bool own_socket = !inherited;
  Listener listener =
      own_socket ? Listener(choose_socket(arguments, config)) : Listener(std::move(inherited), supervisor);
  if (own_socket && supervisor.has_store()) listener.leave_with(supervisor);
  const std::string identity = listener.identity();
  const std::string program = own_program();
  if (detaches) detach();
  log::start(config.log_level);
  if (!problem.empty()) log::warning(problem, "; the config of the daemon before stays in force");

  // The end of a process that nothing outlives is a full stop.
  const AtExit clean_up([&] {
    if (!supervisor.has_store()) remove_posix_segments(identity);
  });
  if (!supervisor.has_store() && !arguments.no_keeper) {
    return keep_daemon(program, command, listener.fd(), arguments.config.empty() ? Fd() : copy_of(config),
                       arguments.watchdog, supervisor);
  }
  // The keeper may have started it by way of a descriptor.
  ::prctl(PR_SET_NAME, "tensord");
  raise_descriptor_limit();
  blame::start(supervisor);
  const SocketPlace place(listener, supervisor);
  RecoveredState recovered =
      recover_state(config, place.identity(), supervisor, {listener.path(), !arguments.on_demand});
  const bool has_default_disk = config.add_device_pools || (!arguments.on_demand && wire::has_systemd_state());
  Server(config, config_file, listener, place, supervisor, std::move(recovered), arguments.idle_exit,
         has_default_disk ? wire::default_disk(listener.path(), !arguments.on_demand).native() : "")
      .run();
  return 0;
}

}  // namespace
}  // namespace tensord::daemon

int main(int argc, char** argv) {
  tensord::daemon::Arguments arguments;
  CLI::App app("Owns this machine's tensor memory and lends it to processes. Stays in the foreground.", "tensord");
  app.add_option("--config", arguments.config, "TOML file with the pools (default: half the memory, and each device)")
      ->check(tensord::refuse_empty)
      ->type_name("FILE");
  app.add_option("--socket", arguments.socket,
                 "Where to listen (default: from the config, TENSORD_SOCKET, or this user's own)")
      ->check(tensord::refuse_empty)
      ->type_name("PATH");
  app.add_flag("--check-config", arguments.check_config, "Check the configuration and exit");
  app.add_option_function<std::string>(
         "--idle-exit",
         [&](const std::string& word) {
           arguments.idle_exit = tensord::parse_time_option("--idle-exit", word, false).count();
         },
         "Exit after this long without a client, a ticket or a name that does not persist")
      ->type_name("SECONDS");
  app.add_option_function<std::string>(
         "--watchdog", [&](const std::string& word) { arguments.watchdog = tensord::daemon::parse_watchdog(word); },
         "Have the keeper replace a daemon that is silent for this long (default: 30; 0 for never)")
      ->type_name("SECONDS");
  app.add_flag("--no-keeper", arguments.no_keeper, "Run as one process, whose death outside systemd loses everything");
  // Between the client library and the daemon, and not for users.
  app.add_flag("--on-demand", arguments.on_demand)->group("");
  // For the unit's check before a reload, which a failing GPU must not hold up.
  app.add_flag("--skip-drivers", arguments.skip_drivers)->group("");
  app.set_version_flag("--version", tensord::cat("tensord ", tensord::release_version()));

  // Any other exception is a bug. Uncaught, it ends the daemon where it was thrown, and the next one can tell of what.
  try {
    app.parse(argc, argv);
    return tensord::daemon::run(arguments, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    std::cerr << "tensord: " << tensord::printable(error.what()) << "; see tensord --help\n";
    return 2;
  } catch (const tensord::Error& error) {
    if (arguments.on_demand && error.code() == tensord::Code::already_exists) return 0;
    std::cerr << "tensord: " << error.what() << "\n";
    return 1;
  }
}
