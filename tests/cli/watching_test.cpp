// The verbs that watch and diagnose.

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "cli/fixture.hpp"
#include "wire/socket.hpp"

namespace tensord::test {
namespace {

using Json = nlohmann::json;
using Watching = CliTest;

Json finding(const Outcome& outcome, const char* check) {
  for (const Json& each : Json::parse(outcome.out)) {
    if (each.at("check") == check) return each;
  }
  return nullptr;
}

TEST_F(Watching, ChannelsShowsEndsQueuesAndDrops) {
  EXPECT_EQ(output({"--json", "channels"}), "[]\n");
  const Receiver receiver = client_.receiver("cam\x1b", {.policy = Policy::latest, .depth = 2});
  const Sender sender = client_.sender("cam\x1b");
  for (int count = 0; count < 5; ++count) sender.send(matrix());
  const Message kept = receiver.recv();

  const Json channel = Json::parse(output({"--json", "channels", "--interval", "0.01"})).at(0);
  EXPECT_EQ(channel.at("name"), "cam\x1b");
  const Json& from = channel.at("senders").at(0);
  EXPECT_EQ(Json({from.at("pid"), from.at("messages"), from.at("rate")}), Json({::getpid(), 5, 0.0}));
  const Json& to = channel.at("receivers").at(0);
  EXPECT_EQ(Json({to.at("policy"), to.at("depth"), to.at("queued"), to.at("kept"), to.at("dropped")}),
            Json({"latest", 2, 1, 1, 3}));
  const std::string table = output({"channels", "--interval", "0.01"});
  EXPECT_TRUE(contains(table, "cam\\x1b  latest"));
  EXPECT_TRUE(contains(table, "1      0.0     1/2     1        3"));
}

TEST_F(Watching, ChannelsMeasuresARateWhileMessagesFlow) {
  const Process camera([&](const Line&) {
    const Client client = daemon_.connect();
    const Receiver receiver = client.receiver("camera", {.policy = Policy::latest});
    const Sender sender = client.sender("camera");
    while (sender.send(matrix()) == 1) ::usleep(1000);
  });
  EXPECT_TRUE(eventually([&] {
    const Json channels = Json::parse(output({"--json", "channels", "--interval", "0.05"}));
    if (channels.empty() || channels[0].at("senders").empty()) return false;
    const double rate = channels[0].at("senders").at(0).at("rate");
    return rate > 10 && rate < 2000;
  }));
}

TEST_F(Watching, TopIntoAPipeGivesOnePictureWithTheLargestFirst) {
  client_.put("a", matrix());
  client_.put("b", zeros({1000}, DType::uint8));
  const Json top = Json::parse(output({"--json", "top"}));
  EXPECT_EQ(top.at("names").at(0).at("name"), "b");
  EXPECT_EQ(Json({top.at("status").at("names"), top.at("pools").size(), top.at("clients").size(), top.at("channels")}),
            Json({2, 3, 1, Json::array()}));
  const std::string text = output({"top"});
  for (const char* part : {"1 clients, 2 names", "\nPOOL ", " CLIENTS ", "\nNAME ", "\nCHANNEL "})
    EXPECT_TRUE(contains(text, part));
  EXPECT_EQ(text.find('\x1b'), std::string::npos);
}

TEST_F(Watching, TopFollowsChangesFitsItsTerminalAndGivesItBack) {
  const Fd terminal(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  ASSERT_TRUE(terminal && ::grantpt(terminal.get()) == 0 && ::unlockpt(terminal.get()) == 0);
  const winsize size{.ws_row = 18, .ws_col = 80};
  ASSERT_EQ(::ioctl(terminal.get(), TIOCSWINSZ, &size), 0);
  const Fd other_side(::open(::ptsname(terminal.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
  const auto comes_to_show = [&](std::string_view words) {
    std::string seen;
    return eventually([&] {
      std::array<char, 4096> bytes{};
      pollfd readable{.fd = terminal.get(), .events = POLLIN};
      if (::poll(&readable, 1, 0) == 1)
        seen.append(bytes.data(), std::max<ssize_t>(0, ::read(terminal.get(), bytes.data(), bytes.size())));
      return seen.find(words) != std::string::npos;
    });
  };
  const auto echoes = [&] {
    termios settings{};
    return ::tcgetattr(other_side.get(), &settings) == 0 && (settings.c_lflag & ECHO) != 0;
  };

  for (const bool by_key : {true, false}) {
    Process top(command({"top", "--interval", "0.02"}), files_ / "log", [&] {
      ::setenv("TERM", "xterm", 1);
      for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) ::dup2(other_side.get(), stream);
    });
    ASSERT_TRUE(comes_to_show("CHANNEL"));
    EXPECT_FALSE(echoes());
    for (int name = 0; name < 20; ++name) client_.put(cat("name ", name), matrix());
    EXPECT_TRUE(comes_to_show("and 16 more"));
    EXPECT_TRUE(comes_to_show("COMMAND\x1b[H")) << "the last heading is on the last row";
    by_key ? static_cast<void>(::write(terminal.get(), "q", 1) == 1) : top.signal(SIGTERM);
    EXPECT_TRUE(comes_to_show("\x1b[?1049l"));
    EXPECT_EQ(top.wait(), by_key ? 0 : 128 + SIGTERM);
    EXPECT_TRUE(echoes());
  }
}

TEST_F(Watching, WatchPrintsALineForEachEventUntilAFullStop) {
  const std::uint64_t first = client_.put("lora/a\n", matrix());
  Process text(command({"watch", "lora/"}), files_ / "text");
  Process json(command({"--json", "watch", "lora/"}), files_ / "json");
  const auto both_print = [&](int lines) {
    return eventually(
        [&] { return std::ranges::count(read_file(files_ / "text") + read_file(files_ / "json"), '\n') == 2 * lines; });
  };
  ASSERT_TRUE(both_print(1));
  client_.put("other", matrix());
  client_.remove("lora/a\n");
  ASSERT_TRUE(both_print(2));
  EXPECT_EQ(read_file(files_ / "text"), cat("put      ", first, "  lora/a\\n\nremoved  ", first, "  lora/a\\n\n"));
  EXPECT_TRUE(
      read_file(files_ / "json").ends_with(cat(R"({"name":"lora/a\n","revision":)", first, ",\"removed\":true}\n")));

  daemon_.kill();
  EXPECT_EQ(text.wait(), 1);
  EXPECT_TRUE(contains(read_file(files_ / "text"), "\ntensorctl: the daemon"));
  daemon_.start();
}

TEST_F(Watching, MetricsIsPrometheusTextOrItsSamples) {
  const Receiver receiver = client_.receiver("a \"b\", c}");
  EXPECT_TRUE(contains(output({"metrics"}), "# TYPE tensord_clients gauge\ntensord_clients 2\n"));
  const Json samples = Json::parse(output({"--json", "metrics"}));
  const Json capacity{
      {"name", "tensord_pool_capacity_bytes"}, {"labels", {{"pool", "small"}, {"memory", "shm"}}}, {"value", 2 << 20}};
  EXPECT_EQ(std::ranges::count(samples, capacity), 1);
  EXPECT_EQ(samples.back().at("labels").at("channel"), "a \"b\", c}");
}

TEST_F(Watching, DoctorChecksEverythingAndChangesNothing) {
  client_.put("all", zeros({2 << 20}, DType::uint8), {.placement = {.pool = "small"}, .evictable = true});
  const Outcome outcome = ctl({"--json", "doctor"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(finding(outcome, "socket").at("verdict"), "ok");
  EXPECT_TRUE(
      contains(finding(outcome, "rights").at("finding").get<std::string>(), "may write 'default', 'small', 'spare'"));
  EXPECT_TRUE(
      contains(finding(outcome, "memory").at("finding").get<std::string>(), "pool 'small' has 2 MiB of its 2 MiB"));
  for (const char* check : {"daemon", "limits", "memory", "huge_pages", "heaps", "gpus"}) {
    const Json found = finding(outcome, check);
    EXPECT_EQ(found.at("cure").is_null(), found.at("verdict") == "ok") << found;
  }
  EXPECT_TRUE(client_.contains("all"));
  EXPECT_EQ(client_.pools().at(0).reserved_bytes, 0U);
}

TEST(Doctor, SaysHowToEmptyAPoolThatLeftTheConfig) {
  Daemon daemon("[pool.kept]\n[pool.old]");
  daemon.connect().put("name", zeros({8}, DType::uint8), {.placement = {.pool = "old"}});
  daemon.folder().write("tensord.toml", "[pool.kept]");
  daemon.restart();
  const Outcome outcome = run({program("tensorctl"), "--json", "doctor", "--socket", daemon.socket()});
  EXPECT_TRUE(contains(finding(outcome, "memory").at("cure").get<std::string>(), "remove its names"));
  EXPECT_TRUE(finding(outcome, "rights").at("finding").get<std::string>().ends_with("may write 'kept'"));
}

TEST(Doctor, TellsTheWaysInWhichASocketIsWrong) {
  const TempDir folder;
  wire::listen_on(folder / "stale");
  for (const auto& [path, words] : {std::pair(folder / "missing", "does not exist"),
                                    {folder.write("file", ""), "is not a socket"},
                                    {folder / "stale", "nobody listens"},
                                    {folder / std::string(200, 'x'), "choose a shorter one"}}) {
    const Outcome outcome = run({program("tensorctl"), "--json", "doctor", "--socket", path});
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(contains(finding(outcome, "socket").at("finding").get<std::string>(), words));
    EXPECT_FALSE(finding(outcome, "huge_pages").is_null());
  }
}

TEST(Doctor, WarnsOfAUserNearALimitAndOfARefusedReload) {
  const Daemon daemon("[limits]\nnames = 1");
  daemon.connect().put("name", zeros({1}, DType::uint8));
  daemon.folder().write("tensord.toml", "nonsense");
  daemon.process().signal(SIGHUP);
  ASSERT_TRUE(eventually([&] { return contains(daemon.log(), "stays in force"); }));
  const Outcome outcome = run({program("tensorctl"), "doctor", "--socket", daemon.socket()});
  EXPECT_EQ(outcome.status, 0);
  for (const char* words : {"is at 1 of its 1 names", "-> raise limits.names", "refused its config"})
    EXPECT_TRUE(contains(outcome.out, words));
}

TEST(Reporting, StartsNoDaemon) {
  if (std::filesystem::exists("/run/tensord/tensord.sock")) GTEST_SKIP() << "this machine has a daemon of its own";
  const TempDir folder;
  const Words environment{"TENSORD_SOCKET", cat("XDG_RUNTIME_DIR=", folder.path().c_str())};
  for (Words words : std::vector<Words>{{"status"},
                                        {"pools"},
                                        {"ls"},
                                        {"show", "a"},
                                        {"clients"},
                                        {"channels"},
                                        {"top"},
                                        {"metrics"},
                                        {"rm", "a"},
                                        {"trim"}}) {
    words.insert(words.begin(), program("tensorctl"));
    EXPECT_TRUE(refused(run(words, environment), 1, "no daemon is running")) << words[1];
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "tensord"));
  EXPECT_EQ(finding(run({program("tensorctl"), "--json", "doctor"}, environment), "socket").at("verdict"), "absent");
}

}  // namespace
}  // namespace tensord::test
