#pragma once

#include <tensord/dtype.hpp>
#include <tensord/memory.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tensord {

/// A timeout or a time to live. Any `std::chrono` duration converts to it.
using Seconds = std::chrono::duration<double>;
inline constexpr Seconds kForever{std::numeric_limits<double>::infinity()};

/// Text that travels with a value: UTF-8, up to 64 KiB in all.
using Meta = std::map<std::string, std::string>;

/// Where new memory comes from. By default a new tensor goes to the first `shm` pool that the user may write
/// ("default" before the others), and a copy stays where its source is.
struct Placement {
  std::string pool{};
  std::optional<Memory> memory{};  ///< A kind asked for by name never falls back to another.
  std::string device{};            ///< "cpu" or "cuda:N".
  void* stream = nullptr;          ///< The CUDA stream that will use the memory, and that copies run on.
  Seconds timeout{0};              ///< How long to wait for room in a full pool.
};

struct ConnectOptions {
  /// Empty: `TENSORD_SOCKET`, else the system's daemon, else the user's own, which is started if need be.
  std::string socket{};
  Seconds timeout{0};  ///< How long to wait for a daemon to appear.
  /// How long a call may poll for its reply before it sleeps, up to 10 ms. Polling stops by itself while it does not
  /// pay.
  Seconds spin{100e-6};
};

struct PutOptions {
  Meta meta{};
  bool replace = true;     ///< If false, an existing name is an `already_exists` error.
  bool writable = false;   ///< Share for writing instead of freezing.
  Placement placement{};   ///< For the data that has to be copied in.
  Seconds ttl = kForever;  ///< The name is removed after this long. Those who got it keep it.
  /// The name may be removed to make room, or moved to its pool's disk: least recently used first, never while it is
  /// held.
  bool evictable = false;
};

/// Whether a call returns only once its value is durable on the pool's disk. The name then survives a full stop and a
/// power cut, until it is removed or replaced. It cannot be `writable` or `evictable`, and must lie in `shm`.
enum class Persist : bool { no, yes };

struct PatchOptions {
  Meta meta{};                                 ///< These entries are added to the name's meta, or replace those in it.
  std::optional<std::uint64_t> if_revision{};  ///< Patch only this revision, and otherwise throw `changed`.
  Seconds timeout{0};                          ///< How long to wait for room in a full pool.
  void* stream = nullptr;                      ///< The CUDA stream that copies run on.
};

struct GetOptions {
  Seconds timeout{0};            ///< How long to wait for the name, or for a newer revision.
  std::uint64_t newer_than = 0;  ///< Accept only a revision above this one.
  bool writable = false;         ///< Needs a name that was put as writable.
};

struct GetOrPutOptions {
  Seconds timeout = kForever;  ///< How long to wait while another process makes the value.
  PutOptions put{};
  std::uint64_t newer_than = 0;  ///< A revision up to this one counts as missing, and is replaced.
};

/// What `load` does with a name that did not come from the same path.
enum class IfDifferent { error, keep, replace };

struct LoadOptions {
  IfDifferent if_different = IfDifferent::error;
  bool reload = false;         ///< Read the files and publish a new revision whatever the name holds.
  Seconds timeout = kForever;  ///< How long to wait while another process loads the name.
  Placement placement{};
  /// Told how many bytes have been read, from one thread at a time. An exception from it cancels the load.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
  Seconds ttl = kForever;  ///< With `evictable`, as in PutOptions, if this call publishes the name.
  bool evictable = false;
};

struct ImportOptions {
  std::vector<std::int64_t> shape{};  ///< Empty for one axis over the whole DMA-BUF.
  DType dtype = DType::uint8;
  std::string pool{};  ///< By default the first `dma` pool that the user may write.
  /// Called once, on a thread of the library, when the last holder in any process has let go. It must not throw. It is
  /// not called if the import fails, or if this process or the daemon has ended for good.
  std::function<void()> on_release{};
};

struct ShareOptions {
  Seconds ttl{60};           ///< After this, the ticket is void and no longer holds its memory.
  std::uint32_t claims = 1;  ///< How many times it can be claimed.
  Placement placement{};     ///< For the data that has to be copied in.
};

}  // namespace tensord
