// Loading a checkpoint of 1 GiB, and reaching its pages from another process.

#include <fcntl.h>
#include <sys/mman.h>

#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "checkpoint.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

std::uint64_t file_size() { return std::filesystem::file_size(shared_checkpoint()); }
Fd open_file() { return Fd(::open(shared_checkpoint().c_str(), O_RDONLY | O_CLOEXEC)); }

void read_file_into(std::byte* memory) {
  const Fd file = open_file();
  for (ssize_t count = 0; (count = ::read(file.get(), memory, 8 * kMiB)) > 0;) memory += count;
}

void touch(const void* data, std::uint64_t bytes) {
  const auto* memory = static_cast<const volatile char*>(data);
  for (std::uint64_t at = 0; at < bytes; at += 4 * kKiB) static_cast<void>(memory[at]);
}

void touch(const Bundle& model) {
  for (const auto& [key, tensor] : model) touch(tensor.raw_data(), tensor.nbytes());
}

double map_and_touch(const Fd& file) {
  const std::uint64_t size = file_size();
  MappedFile mapped;
  return seconds_for([&] {
    mapped = MappedFile(file.get(), 0, size, MappedFile::Access::read);
    touch(mapped.data(), size);
  });
}

struct PlainSharedMemory {
  Fd file = sealed_memfd("floor", file_size());
  MappedFile mapped{file.get(), 0, file_size(), MappedFile::Access::write};
};

void add_attaching() {
  count("touch/tensord", [] {
    const test::Daemon daemon(kConfig);
    daemon.connect().load("model", shared_checkpoint());
    return settled([&] {
      const Client client = daemon.connect();
      Bundle model;
      return seconds_for([&] {
        model = client.get("model").bundle();
        touch(model);
      });
    });
  });
  count("touch/touching them when they are mapped", [] {
    const test::Daemon daemon(kConfig);
    const Bundle model = daemon.connect().load("model", shared_checkpoint()).bundle();
    return settled([&] { return seconds_for([&] { touch(model); }); });
  });
  count("touch/shared memory in 4 KiB pages", [] {
    const PlainSharedMemory memory;
    read_file_into(memory.mapped.data());
    return settled([&] { return map_and_touch(memory.file); });
  });
  count("touch/`mmap` of the file", [] { return settled([] { return map_and_touch(open_file()); }); });
  count("touch/private memory", [] {
    const test::Daemon daemon(kConfig);
    daemon.connect().load("model", shared_checkpoint());
    // The worker is a program of its own, because a fork would start with this process's free heap.
    return std::stod(test::run({test::program("tensord-demo"), "--private-bytes", daemon.socket()}).out);
  });
  target("private memory after attaching", "touch/private memory", Goal::bytes_at_most, kMiB);
  target("attach and touch every page", "touch/tensord", Goal::speed_at_least, 20,
         "touch/shared memory in 4 KiB pages");
  target("the same", "touch/tensord", Goal::times_at_most, 1, "touch/`mmap` of the file");
  target("the same", "touch/tensord", Goal::floor_only, 0, "touch/touching them when they are mapped");
}

void add_loading() {
  count("load/tensord", [] {
    const test::Daemon daemon(kConfig);
    const Client client = daemon.connect();
    return settled([&] {
      const double seconds = seconds_for([&] { client.load("model", shared_checkpoint()); });
      client.remove("model");
      client.trim();
      return seconds;
    });
  });
  count("load/`read` into fresh shared memory", [] {
    return settled([] {
      const PlainSharedMemory memory;
      return seconds_for([&] { read_file_into(memory.mapped.data()); });
    });
  });
  count("load/`read` into warm memory", [] {
    const test::Daemon daemon(kConfig);
    const Tensor warm = daemon.connect().empty({static_cast<std::int64_t>(file_size())}, DType::uint8);
    return settled(
        [&] { return seconds_for([&] { read_file_into(static_cast<std::byte*>(warm.mutable_raw_data())); }); });
  });
  target("`load` of 1 GiB from the page cache", "load/tensord", Goal::speed_at_least, 4,
         "load/`read` into fresh shared memory");
  target("the same", "load/tensord", Goal::times_at_most, 2.5, "load/`read` into warm memory");
}

}  // namespace

void add_weights() {
  add_attaching();
  add_loading();
}

}  // namespace tensord::bench
