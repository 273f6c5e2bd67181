#include <netinet/in.h>

#include "service/fixture.hpp"

namespace tensord::test {
namespace {

class Metrics : public testing::Test {
 protected:
  [[nodiscard]] std::uint16_t port() const {
    constexpr std::string_view kStart = "http://127.0.0.1:";
    const std::string log = daemon.log();
    return std::stoi(log.substr(log.rfind(kStart) + kStart.size()));
  }
  [[nodiscard]] Fd connect() const {
    Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port()), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
      fail_errno("connect");
    return socket;
  }
  [[nodiscard]] std::string fetch(std::string_view request) const {
    const Fd socket = connect();
    for (const char& byte : request.substr(0, 3)) wire::send_all(socket.get(), {&byte, 1});
    wire::send_all(socket.get(), request.substr(3));
    std::string response;
    std::array<char, 4096> bytes{};
    for (ssize_t count = 0; (count = ::read(socket.get(), bytes.data(), bytes.size())) > 0;)
      response.append(bytes.data(), count);
    return response;
  }

  static constexpr std::string_view kRequest = "GET /metrics?a=b HTTP/1.1\r\nHost: localhost\r\n\r\n";
  Daemon daemon{"metrics = '127.0.0.1:0'\n" + pool_config("4MiB", "quota = '4MiB'")};
};

TEST_F(Metrics, AreServedOverHttpWithUsersTextEscaped) {
  const Client client = daemon.connect();
  for (const char* name : {"a", "b", "c"}) client.put(name, allocate(client, 2 * kMiB), {.evictable = true});
  const Receiver receiver = client.receiver("a\"b\\\n\x1b");
  const std::string response = fetch(kRequest);
  const std::size_t body = response.find("\r\n\r\n") + 4;
  EXPECT_TRUE(response.starts_with("HTTP/1.1 200 OK\r\n"));
  for (const std::string& line : {cat("Content-Length: ", response.size() - body, "\r"), cat("tensord_names 2"),
                                  cat("# TYPE tensord_pool_evictions_total "
                                      "counter\ntensord_pool_evictions_total{pool=\"default\",memory=\"shm\"} 1"),
                                  cat("tensord_pool_used_bytes{pool=\"default\",memory=\"shm\"} ", 4 * kMiB),
                                  cat("tensord_user_usage{uid=\"", ::geteuid(), "\",limit=\"names\"} 2")}) {
    EXPECT_TRUE(contains(response, cat("\n", line, "\n")));
  }
  EXPECT_TRUE(contains(response, R"(tensord_channel_queued_messages{channel="a\"b\\\\n\\x1b",end=")"));
}

TEST_F(Metrics, OtherRequestsAreRefusedAndSilentOnesShutNobodyOut) {
  std::vector<Fd> silent(30);
  for (Fd& socket : silent) socket = connect();
  EXPECT_TRUE(fetch("GET / HTTP/1.0\n\n").starts_with("HTTP/1.1 404"));
  EXPECT_TRUE(fetch("POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 405"));
  EXPECT_TRUE(fetch(std::string(8192, 'x')).starts_with("HTTP/1.1 431"));
  EXPECT_TRUE(fetch("HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("close\r\n\r\n"));
  EXPECT_TRUE(contains(fetch(kRequest), "\ntensord_clients 0\n"));
}

TEST_F(Metrics, RequestsThatAreTypedByHandAreServedToo) {
  for (const char* request :
       {"GET /metrics\n\n", "GET /metrics HTTP/1.1\nno header\n\n", "GET /metrics HTTP/2\r\n\r\n"})
    EXPECT_TRUE(fetch(request).starts_with("HTTP/1.1 200 OK\r\n")) << request;
  EXPECT_TRUE(fetch("hello\n\n").starts_with("HTTP/1.1 405"));
}

TEST_F(Metrics, APortThatIsTakenCostsOnlyTheEndpoint) {
  const Daemon second(cat("metrics = ", port()));
  EXPECT_TRUE(contains(second.log(), cat("cannot serve metrics on 127.0.0.1:", port())));
  EXPECT_TRUE(contains(second.connect().metrics(), "\ntensord_clients 1\n"));
}

TEST(MetricsByDefault, OpenNoPort) {
  const Daemon daemon;
  const std::string sockets = read_file("/proc/net/tcp") + read_file("/proc/net/tcp6");
  int seen = 0;
  for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", daemon.pid(), "/fd"))) {
    const std::string target = std::filesystem::read_symlink(entry);
    if (!target.starts_with("socket:[")) continue;
    ++seen;
    EXPECT_FALSE(contains(sockets, cat(" ", target.substr(8, target.size() - 9), " 1 0")));
  }
  EXPECT_GT(seen, 0);
}

}  // namespace
}  // namespace tensord::test
