// The installed package, as a user outside the source tree meets it.

#include <gtest/gtest.h>

#include <csignal>
#include <sstream>

#include "base/at_exit.hpp"
#include "base/sizes.hpp"
#include "support/daemon.hpp"
#include "support/expect.hpp"
#include "wire/socket_path.hpp"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr const char* kSquares = "Tensor([[0, 1, 4], [9, 16, 25]], shape=[2, 3], dtype=int32, memory=shm, read-only)\n";

// Runs a shell script with the arguments as $1, $2 and so on, and returns its output.
std::string shell(const std::string& script, const Words& arguments, Words environment = {}) {
  Words command{"/bin/sh", "-ec", script, "sh"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  environment.insert(environment.begin(), {"LD_LIBRARY_PATH", "TENSORD_SOCKET", "LC_ALL=C"});
  const Outcome outcome = run(command, environment);
  if (outcome.status != 0) fail(Code::system, script, " exited with ", outcome.status, ":\n", outcome.out, outcome.err);
  return outcome.out;
}

class Installed : public testing::Test {
 protected:
  // The prefix is moved, so nothing can depend on where it was installed. DESTDIR confines absolute destinations too.
  Installed() {
    shell(R"("$1" --install "$2" --prefix /first)", {CMAKE, BUILD_DIR}, {"DESTDIR=" + folder.path()});
    fs::rename(folder / "first", prefix);
    fs::copy(SOURCE_DIR "/examples/c", folder / "c");
    fs::copy(SOURCE_DIR "/examples/cpp", folder / "cpp");
  }

  // The package must not look for the libraries that tensord was built with.
  void build_with_cmake(const std::string& example) const {
    shell(R"("$1" -S "$2" -B "$2/build" -G "$3" -DCMAKE_PREFIX_PATH="$4" \
               -DCMAKE_DISABLE_FIND_PACKAGE_Boost=ON -DCMAKE_DISABLE_FIND_PACKAGE_Protobuf=ON
             "$1" --build "$2/build")",
          {CMAKE, folder / example, GENERATOR, prefix},
          {"CC=" C_COMPILER, "CXX=" CXX_COMPILER, "CFLAGS=-Wall -Wextra -Werror", "CXXFLAGS=-Wall -Wextra -Werror"});
  }

  [[nodiscard]] std::string with_daemon(const std::string& script, const Words& arguments) const {
    const std::string socket = folder / "tensord.sock";
    const Process daemon({prefix + "/bin/tensord", "--socket", socket}, folder / "log");
    connect({.socket = socket, .timeout = kPatient});
    return shell(script, arguments, {"TENSORD_SOCKET=" + socket});
  }

  const TempDir folder;
  const std::string prefix = folder / "prefix";
  const std::string libraries = prefix + "/" LIB_DIR;
  const std::string library = libraries + "/libtensord.so.0";
};

TEST_F(Installed, TheCppExampleBuildsWithFindPackage) {
  build_with_cmake("cpp");
  EXPECT_EQ(with_daemon(R"("$1" share | "$1" claim)", {folder / "cpp/build/by_ticket"}),
            "Tensor([[100, 4], [2, 5], [3, 6]], shape=[3, 2], dtype=int32, memory=shm) at version 1\n");
}

TEST_F(Installed, TheCExampleBuildsWithFindPackageInAProjectWithoutCpp) {
  build_with_cmake("c");
  EXPECT_EQ(with_daemon(R"("$1" get & "$1" put; wait $!)", {folder / "c/build/by_name"}), kSquares);
}

TEST_F(Installed, TheCExampleBuildsWithPkgConfigAndStartsTheInstalledDaemon) {
  const std::string example = folder / "by_name";
  const std::string search = "PKG_CONFIG_LIBDIR=" + libraries + "/pkgconfig";
  EXPECT_EQ(shell("pkg-config --modversion tensord", {}, {search, "PKG_CONFIG_PATH"}), cat(version(), "\n"));
  shell(R"sh("$1" -std=c99 -pedantic -Wall -Wextra -Werror "$2" -o "$3" $(pkg-config --cflags --libs tensord) \
               -Wl,-rpath,"$(pkg-config --variable=libdir tensord)")sh",
        {C_COMPILER, folder / "c/by_name.c", example}, {search, "PKG_CONFIG_PATH"});
  if (fs::exists(wire::kSystemSocket)) GTEST_SKIP() << "the system's daemon would answer instead of one on demand";

  const Words private_daemon{"XDG_RUNTIME_DIR=" + folder.path(), "PATH=/nonexistent"};
  shell(R"("$1" put)", {example}, private_daemon);
  const pid_t daemon = connect({.socket = folder / "tensord/tensord.sock"}).status().pid;
  ASSERT_GT(daemon, 0);
  const AtExit stop([&] { ::kill(daemon, SIGTERM); });
  EXPECT_EQ(fs::read_symlink(cat("/proc/", daemon, "/exe")), fs::canonical(prefix + "/bin/tensord"));
  EXPECT_EQ(shell(R"("$1" get)", {example}, private_daemon), kSquares);
}

TEST_F(Installed, EveryProgramRunsFromTheMovedPrefix) {
  for (const fs::path& program : fs::directory_iterator(prefix + "/bin")) {
    EXPECT_TRUE(contains(shell(R"("$1" --help)", {program}), program.filename().string()));
    EXPECT_TRUE(contains(shell(R"(readelf --dynamic "$1")", {program}), "path: [$ORIGIN/../" LIB_DIR "]"));
  }
}

TEST_F(Installed, HeadersAndPackageFilesNameNoDependencyAndNoPathOfTheBuild) {
  EXPECT_EQ(shell("ls \"$1\"", {prefix + "/include"}), "tensord\n");
  EXPECT_EQ(shell(R"(grep -rilF -e boost -e protobuf -e "$1" -e "$2" "$3" "$4/cmake" "$4/pkgconfig" || [ $? = 1 ])",
                  {SOURCE_DIR "/", "/first", prefix + "/include", libraries}),
            "");
}

TEST_F(Installed, TheLibraryIsSmallHasASonameAndNeedsNoLogger) {
  const std::string dynamic = shell(R"(readelf --dynamic "$1")", {library});
  EXPECT_TRUE(contains(dynamic, "soname: [libtensord.so.0]"));
  EXPECT_FALSE(contains(dynamic, "spdlog"));
  EXPECT_FALSE(contains(dynamic, "libfmt"));
  EXPECT_FALSE(contains(shell(R"(nm "$1")", {library}), "spdlog"));
  shell(R"(strip -o "$2" "$1")", {library, folder / "stripped"});
  EXPECT_LT(fs::file_size(folder / "stripped"), 2 * kMiB);
}

TEST_F(Installed, TheLibraryExportsItsPublicInterfaceAndNothingElse) {
  const std::string symbols = shell(R"(nm --dynamic --defined-only --demangle "$1" | cut -d' ' -f3-)", {library});
  std::istringstream lines(symbols);
  for (std::string symbol; std::getline(lines, symbol);) {
    EXPECT_FALSE(contains(symbol, "tensord::detail")) << symbol;
    if (symbol.starts_with("typeinfo ") || symbol.starts_with("vtable ")) symbol.erase(0, symbol.find(" for ") + 5);
    EXPECT_TRUE(symbol.starts_with("tensord_") || symbol.starts_with("tensord::") || symbol == "TENSORD_0") << symbol;
  }
  EXPECT_TRUE(contains(symbols, "typeinfo for tensord::Error"));

  std::istringstream declared(shell(R"(sed -n 's/^TENSORD_API [^(]* \(tensord_[a-z_]*\)(.*/\1/p' "$1")",
                                    {prefix + "/include/tensord/tensord.h"}));
  EXPECT_TRUE(contains(declared.str(), "tensord_connect\n"));
  for (std::string function; declared >> function;) EXPECT_TRUE(contains(symbols, function + "@"));
}

TEST_F(Installed, TheLibraryExportsExactlyTheListedSymbols) {
  const std::string compare = R"(nm --dynamic --defined-only --format=just-symbols "$1" | c++filt | LC_ALL=C sort -u |
                                 diff - "$2" || [ $? = 1 ])";
  EXPECT_EQ(shell(compare, {library, SOURCE_DIR "/tests/install/exported_symbols.txt"}), "")
      << "a line with > was released and must stay; add those with < to the list if they are meant to be public";
}

}  // namespace
}  // namespace tensord::test
