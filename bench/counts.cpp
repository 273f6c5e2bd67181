// tensord-counts SOCKET WORK PASSES repeats one piece of work, so that Callgrind can count its instructions. It uses
// only the public interface, and so runs with the library of any version.

#include <tensord/tensord.hpp>

#include <cstdio>
#include <functional>
#include <map>
#include <string>

int main(int argc, char** argv) {
  using namespace tensord;
  if (argc != 4) {
    std::fputs("usage: tensord-counts SOCKET WORK PASSES\n", stderr);
    return 2;
  }
  // Polling would make the count depend on time.
  const Client client = connect({.socket = argv[1], .spin = Seconds(0)});
  const Receiver receiver = client.receiver("counts");
  const Sender sender = client.sender("counts");
  const Tensor pooled = client.empty({1024}, DType::uint8);
  const Tensor on_heap = zeros({1024}, DType::uint8);
  client.put("small", on_heap);

  const std::map<std::string, std::function<void()>> works{
      {"allocate", [&] { std::ignore = client.empty({4096}, DType::uint8); }},
      {"guards",
       [&] {
         std::ignore = pooled.read();
         std::ignore = pooled.write();
       }},
      {"message",
       [&] {
         sender.send(client.empty({64}, DType::uint8));
         std::ignore = receiver.recv();
       }},
      {"get", [&] { std::ignore = client.get("small"); }},
      {"put", [&] { client.put("small", on_heap); }},
  };
  const std::function<void()>& work = works.at(argv[2]);
  for (long left = std::stol(argv[3]); left > 0; --left) work();
}
