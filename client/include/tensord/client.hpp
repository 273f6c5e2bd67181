#pragma once

#include <tensord/channel.hpp>
#include <tensord/info.hpp>
#include <tensord/value.hpp>
#include <tensord/watch.hpp>

namespace tensord {

namespace detail {
class ClientState;
}

/// A connection to the daemon. Copies share it, any thread may call it, and it goes on working on both sides of a
/// `fork`. Tensors outlive the client that they came from.
class TENSORD_API Client {
 public:
  Client() noexcept = default;

  /// Closes its senders, receivers and watches, gives cached memory back, and makes this client and its copies throw
  /// `closed`. Tensors stay valid.
  void close() noexcept;

  /// A writable tensor whose bytes are whatever the pool held before.
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;
  [[nodiscard]] Tensor empty(Dims shape, DType dtype, const Placement& placement) const;
  [[nodiscard]] Tensor zeros(Dims shape, DType dtype, const Placement& placement = {}) const;
  /// A picture in a known format, whose rows are padded to 64 bytes unless it gives a pitch.
  [[nodiscard]] Tensor empty_image(const Image& image, const Placement& placement = {}) const;
  /// A copy of contiguous data, or of any tensor.
  [[nodiscard]] Tensor tensor(const void* data, Dims shape, DType dtype, const Placement& placement = {}) const;
  [[nodiscard]] Tensor tensor(const Tensor& source, const Placement& placement = {}) const;

  /// A device's DMA-BUF as a tensor of a `dma` pool, without a copy. The descriptor stays the caller's. The tensor is
  /// writable if the descriptor is, and can be put, shared and sent like any other.
  [[nodiscard]] Tensor import_dma_buf(int descriptor, ImportOptions options = {}) const;

  /// Publishes a value under a name (UTF-8, up to 1,024 bytes) and returns its revision.
  ///
  /// A pool tensor is not copied but frozen: its handles refuse writes from then on. If another holder can still write
  /// it, it is copied instead. `mem` and external tensors are copied, all into one buffer.
  std::uint64_t put(std::string_view name, const Value& value, const PutOptions& options = {}) const;
  std::uint64_t put(std::string_view name, const Value& value, const PutOptions& options, Persist persist) const;
  /// `put`, if the name has exactly this revision, or for 0 if it does not exist. Otherwise it throws `changed`.
  std::uint64_t put_if_revision(std::string_view name, const Value& value, std::uint64_t revision,
                                const PutOptions& options = {}, Persist persist = Persist::no) const;
  /// Replaces or adds some tensors of a name's bundle, and returns the new revision. That shares the other tensors with
  /// the one before, and keeps its time to live and whether it is persistent or evictable. Patches that are made at the
  /// same time all take effect. Throws `not_found`.
  std::uint64_t patch(std::string_view name, const Bundle& tensors, const PatchOptions& options = {}) const;
  /// Throws `not_found`, or `timeout` if it waited. It brings back a name that is only on a disk, whatever the timeout.
  [[nodiscard]] Value get(std::string_view name, const GetOptions& options = {}) const;
  /// Gets the name. If it is missing, `make` runs in one process while the others wait; one of them takes over if that
  /// process dies or `make` throws.
  Value get_or_put(std::string_view name, const std::function<Value()>& make,
                   const GetOrPutOptions& options = {}) const;
  /// Here and in `load`, a value that is there already is made persistent too.
  Value get_or_put(std::string_view name, const std::function<Value()>& make, const GetOrPutOptions& options,
                   Persist persist) const;
  /// Publishes a `.safetensors` or `.npy` file, a sharded index or a model's folder, and returns the value. It attaches
  /// without reading when the name came from these same files, and publishes a new revision when they have changed.
  Value load(std::string_view name, const std::string& path, const LoadOptions& options = {}) const;
  Value load(std::string_view name, const std::string& path, const LoadOptions& options, Persist persist) const;
  /// `load`, converting tensors of float16, bfloat16, float32 and float64 to this one of the four as they are read,
  /// with torch's rounding. For `if_different`, the same files with another dtype are another source.
  Value load_as(std::string_view name, const std::string& path, DType dtype, const LoadOptions& options = {},
                Persist persist = Persist::no) const;
  /// Those who got the value keep it. Throws `not_found`.
  void remove(std::string_view name) const;
  [[nodiscard]] bool contains(std::string_view name) const;
  /// In byte order.
  [[nodiscard]] std::vector<std::string> names(std::string_view prefix = {}) const;
  /// Follows the names that start with the prefix and that the user may read.
  [[nodiscard]] Watch watch(std::string_view prefix = {}) const;

  /// `get`, but it does not count as a use of an evictable name.
  [[nodiscard]] Value peek(std::string_view name) const;

  /// Batches do what the single calls would, in order, in one round trip for up to 256 names. Each name changes
  /// whole. If one fails, those before it may have been put or removed, and the error says how many.
  std::vector<std::uint64_t> put_many(const std::vector<std::pair<std::string, Value>>& values,
                                      const PutOptions& options = {}, Persist persist = Persist::no) const;
  /// Nothing for a name that is missing.
  [[nodiscard]] std::vector<std::optional<Value>> get_many(const std::vector<std::string>& names) const;
  /// It does not count as a use of an evictable name.
  [[nodiscard]] std::vector<bool> contains_many(const std::vector<std::string>& names) const;
  /// Returns how many of them existed.
  std::size_t remove_many(const std::vector<std::string>& names) const;

  /// An unguessable ticket that holds the value until it is claimed or expires, even if this process ends first.
  [[nodiscard]] std::string share(const Value& value, const ShareOptions& options = {}) const;
  /// Throws `not_found` if the ticket is unknown, used up or expired.
  [[nodiscard]] Value claim(std::string_view ticket) const;

  /// Joins a channel, which exists while it has an end. Channels are named as values are, but apart from them.
  [[nodiscard]] Sender sender(std::string_view channel, const SenderOptions& options = {}) const;
  [[nodiscard]] Receiver receiver(std::string_view channel, const ReceiverOptions& options = {}) const;
  [[nodiscard]] Sender sender(std::string_view channel, const SenderOptions& options, Retries retries) const;
  [[nodiscard]] Receiver receiver(std::string_view channel, const ReceiverOptions& options, const Group& group) const;
  /// In byte order.
  [[nodiscard]] std::vector<ChannelInfo> channels() const;
  /// `channels`, with each receiver's group.
  [[nodiscard]] std::vector<ChannelDetails> channel_details() const;

  [[nodiscard]] std::vector<PoolInfo> pools() const;
  /// Returns the pooled memory of one pool, or of all that the user may write, to the system. The result is in bytes.
  std::uint64_t trim(std::string_view pool = {}) const;

  [[nodiscard]] Status status() const;
  /// The daemon's figures in Prometheus's text format.
  [[nodiscard]] std::string metrics() const;
  /// `names`, with details.
  [[nodiscard]] std::vector<NameInfo> list(std::string_view prefix = {}) const;
  /// Throws `not_found`.
  [[nodiscard]] NameInfo info(std::string_view name) const;
  /// `list` and `info`, with where each value is.
  [[nodiscard]] std::vector<NameDetails> list_details(std::string_view prefix = {}) const;
  [[nodiscard]] NameDetails details(std::string_view name) const;
  /// The user's other clients, and other users' as far as they hold buffers of pools that it may write. With a name,
  /// only those that hold its current value, and only that is counted.
  [[nodiscard]] std::vector<ClientInfo> clients(std::string_view holding = {}) const;
  /// What `clients` counts for the process with this pid, by name and revision, the largest first.
  [[nodiscard]] std::vector<HoldingInfo> holdings(std::int32_t pid) const;

 private:
  friend class detail::ClientState;
  std::shared_ptr<detail::ClientState> state_;
};

/// Throws `unavailable` if no daemon answers.
TENSORD_API Client connect(const ConnectOptions& options = {});

/// The library's release, such as "0.2.0".
TENSORD_API std::string_view version();

}  // namespace tensord
