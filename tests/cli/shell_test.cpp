// How tensorctl behaves as a Unix program: its arguments, exit status, pipes and terminals.

#include <fcntl.h>
#include <sys/ioctl.h>

#include <array>
#include <sstream>

#include "cli/fixture.hpp"

namespace tensord::test {
namespace {

// Runs with a socket that nobody listens on, so that no mistake here can reach a real daemon.
Outcome without_daemon(Words words) {
  const TempDir folder;
  words.insert(words.begin(), program("tensorctl"));
  return run(words, {"TENSORD_SOCKET=" + folder / "none.sock"});
}

TEST(Usage, HelpAndVersionNeedNoDaemon) {
  const Outcome help = without_daemon({"--help"});
  EXPECT_EQ(help.status, 0);
  for (const char* verb : {"status", "pools", "ls", "show", "clients", "put", "get", "rm", "trim"}) {
    EXPECT_TRUE(contains(help.out, cat("\n  ", verb, " ")));
    const Outcome own_help = without_daemon({verb, "-h"});
    EXPECT_EQ(own_help.status, 0);
    EXPECT_TRUE(contains(own_help.out, cat("tensorctl ", verb, " ")));
  }
  const Outcome release = without_daemon({"--version"});
  EXPECT_EQ(release.status, 0);
  EXPECT_EQ(release.out, cat("tensorctl ", version(), "\n"));
}

TEST(Usage, MistakesAreNamedAndExitWith2) {
  const std::vector<std::pair<Words, const char*>> mistakes{
      {{}, "no verb is given; use one of status, pools, ls,"},
      {{"--json"}, "no verb is given"},
      {{"list"}, "unknown verb 'list'; use one of"},
      {{"list", "ls"}, "unknown verb 'list'"},
      {{"l\x1b\ns"}, "unknown verb 'l\\x1b\\ns'"},
      {{"--jsno", "ls"}, "unknown option '--jsno'"},
      {{"ls", "-l"}, "unknown option '-l' (see 'tensorctl ls --help')"},
      {{"status", "--pool", "p"}, "unknown option '--pool'"},
      {{"status", "pools"}, "unexpected argument 'pools'"},
      {{"put", "a", "b", "c"}, "unexpected argument 'c'"},
      {{"show"}, "NAME is required"},
      {{"put", "name"}, "FILE is required"},
      {{"rm"}, "NAME is required"},
      {{"ls", "--socket"}, "--socket"},
      {{"--socket", "", "ls"}, "--socket: the value is empty"},
      {{"put", "a", "b", "--pool", ""}, "--pool: the value is empty"},
      {{"trim", ""}, "POOL: the value is empty"},
      {{"get", "a", "b", "--timeout", "soon"}, "'soon' is not a time"},
      {{"get", "a", "b", "--timeout", "5 moons"}, "'5 moons' is not a time"},
      {{"get", "a", "b", "--timeout=-1"}, "'-1' is negative"},
      {{"get", "a", "b", "--timeout", "nan"}, "'nan' is not a time"}};
  for (const auto& [words, message] : mistakes) EXPECT_TRUE(refused(without_daemon(words), 2, message)) << message;
}

TEST(Usage, NoDaemonIsAFailureThatNamesTheSocket) {
  EXPECT_TRUE(refused(without_daemon({"status"}), 1, "none.sock"));
  EXPECT_TRUE(refused(without_daemon({"--json", "rm", "a"}), 1, "none.sock"));
}

class Shell : public CliTest {
 protected:
  // Runs with `fd` as its stream number `stream`; -1 closes that stream. Its other stream is returned as `err`.
  Outcome with_stream(int stream, int fd, const Words& words) const {
    const TempDir folder;
    Process process(command(words), folder / "log", [&] { fd < 0 ? ::close(stream) : ::dup2(fd, stream); });
    const int status = process.wait();
    return {.status = status, .err = read_file(folder / "log")};
  }

  // What `put` draws on a terminal of this width.
  std::string drawn_by_put(unsigned short columns) const {
    const Fd terminal(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
    if (!terminal || ::unlockpt(terminal.get()) != 0) fail_errno("cannot open a terminal");
    const winsize size{.ws_row = 24, .ws_col = columns};
    ::ioctl(terminal.get(), TIOCSWINSZ, &size);
    Fd screen(::open(::ptsname(terminal.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
    const Outcome outcome = with_stream(STDERR_FILENO, screen.get(), {"put", "model", checkpoint()});
    EXPECT_EQ(outcome.status, 0);
    EXPECT_TRUE(outcome.err.starts_with("Stored 'model'")) << outcome.err;
    screen.reset();
    std::string drawn;
    for (char byte = 0; ::read(terminal.get(), &byte, 1) == 1;) drawn += byte;
    return drawn;
  }
};

TEST_F(Shell, TheSocketComesFromEitherSideOfTheVerbOrFromTheEnvironment) {
  const std::string socket = daemon_.socket();
  const std::string pid = cat("\"pid\": ", daemon_.process().pid(), ",");
  EXPECT_TRUE(contains(without_daemon({"--socket", socket, "--json", "status"}).out, pid));
  EXPECT_TRUE(contains(without_daemon({"status", "--json", "--socket", socket}).out, pid));
  EXPECT_TRUE(contains(without_daemon({"--json", "status", "--socket=" + socket}).out, pid));
  EXPECT_TRUE(contains(without_daemon({"--socket", files_ / "none", "status", "--json", "--socket", socket}).out, pid));
  EXPECT_TRUE(contains(run({program("tensorctl"), "status", "--json"}, {"TENSORD_SOCKET=" + socket}).out, pid));
}

TEST_F(Shell, NamesThatLookLikeSyntaxAreOnlyNames) {
  const Words names{"[a,b]", "[]", "{}", "++", "%%", "ls", "rm", "a b", "\x01x", "-5", "--json", "--"};
  for (const char* bystander : {"a", "b", "x"}) client_.put(bystander, matrix());
  for (const std::string& name : names) client_.put(name, matrix());

  EXPECT_TRUE(contains(output({"ls", "--", "--j"}), "\n--json "));
  EXPECT_TRUE(contains(output({"show", "ls"}), "name      ls\n"));
  EXPECT_TRUE(contains(output({"show", "{}"}), "name      {}\n"));
  output({"rm", "[a,b]", "[]", "{}", "++", "%%", "ls", "rm", "a b", "\x01x", "--", "-5", "--json", "--"});
  EXPECT_EQ(client_.names(), (Words{"a", "b", "x"}));
}

TEST_F(Shell, ColumnsLineUpWithWideAndCombiningCharactersInAnyLocale) {
  const std::string very_long(200, 'x');
  client_.put(
      "m",
      Bundle{
          {"ascii-key", matrix()}, {"\u6a21\u578b", matrix()}, {"e\u0301\U0001f680", matrix()}, {very_long, matrix()}});
  EXPECT_TRUE(
      contains(run(command({"show", "m"}), {"LC_ALL=C"}).out, cat("TENSOR     DTYPE    SHAPE   SIZE\n"
                                                                  "ascii-key  float32  [2, 3]  24 B\n"
                                                                  "\u6a21\u578b       float32  [2, 3]  24 B\n"
                                                                  "e\u0301\U0001f680        float32  [2, 3]  24 B\n",
                                                                  very_long, "  float32  [2, 3]  24 B\n")));
}

TEST_F(Shell, AClosedPipeEndsItQuietly) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe2(ends.data(), O_CLOEXEC), 0);
  const Fd writer(ends[1]);
  ::close(ends[0]);
  client_.put("m", matrix());
  for (const char* verb : {"pools", "watch"}) {
    const Outcome outcome = with_stream(STDOUT_FILENO, writer.get(), {verb});
    EXPECT_EQ(outcome.status, 0);
    EXPECT_EQ(outcome.err, "");
  }
}

TEST_F(Shell, ANonBlockingPipeGetsAllOfALongOutput) {
  client_.put("m", matrix(), {.meta = {{"long", std::string(60000, 'x')}}});
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe2(ends.data(), O_CLOEXEC), 0);
  const Fd reader(ends[0]);
  Fd writer(ends[1]);
  ::fcntl(writer.get(), F_SETFL, O_NONBLOCK);
  ::fcntl(writer.get(), F_SETPIPE_SZ, 4096);
  Process show(command({"show", "m"}), files_ / "log", [&] { ::dup2(writer.get(), STDOUT_FILENO); });
  writer.reset();
  std::string text;
  for (char byte = 0; ::read(reader.get(), &byte, 1) == 1;) text += byte;
  EXPECT_EQ(show.wait(), 0);
  EXPECT_TRUE(text.ends_with(cat("long  ", std::string(60000, 'x'), "\n")));
}

TEST_F(Shell, OutputThatCannotBeWrittenIsAFailure) {
  const Fd full(::open("/dev/full", O_WRONLY | O_CLOEXEC));
  ASSERT_TRUE(full);
  for (const Words& words : {Words{"pools"}, Words{"--json", "ls"}, Words{"--help"}}) {
    EXPECT_TRUE(refused(with_stream(STDOUT_FILENO, full.get(), words), 1, "standard output: No space left"));
  }
  EXPECT_TRUE(refused(with_stream(STDOUT_FILENO, -1, {"pools"}), 1, "standard output: Bad file descriptor"));
}

TEST_F(Shell, PutDrawsABarThatFitsTheTerminalAndErasesIt) {
  const std::string wide = drawn_by_put(80);
  EXPECT_TRUE(wide.starts_with("\rLoading..."));
  EXPECT_TRUE(contains(wide, cat("\r[", std::string(46, '#'), "] 100%  4 MiB of 4 MiB")));
  EXPECT_TRUE(wide.ends_with(cat("\r", std::string(79, ' '), "\r")));

  const std::string narrow = drawn_by_put(20);
  EXPECT_TRUE(contains(narrow, "\r100%  4 MiB"));
  std::istringstream frames(narrow);
  for (std::string frame; std::getline(frames, frame, '\r');) EXPECT_LT(frame.size(), 20U) << frame;
}

}  // namespace
}  // namespace tensord::test
