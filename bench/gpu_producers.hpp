#pragma once

#include "support/cuda_app.hpp"
#include "support/process.hpp"

// The other process of the GPU benchmarks, and CUDA IPC with the driver calls that torch.multiprocessing makes for each
// tensor. Its pickling and its file of counts are left out, which favours it.
namespace tensord::bench {

// Runs this program again. For each line that it is sent, it hands over one tensor: {"tensord", SOCKET, BYTES} on the
// channel "batches", and {"ipc", BYTES} as a line of handles.
test::Process start_producer(const std::vector<std::string>& order);
// Does not return in such a process.
void produce_if_asked();

struct IpcHandles {
  CUipcMemHandle memory;
  CUipcEventHandle written;
};

class IpcProducer {
 public:
  explicit IpcProducer(std::uint64_t bytes) : process_(start_producer({"ipc", cat(bytes)})) {}
  [[nodiscard]] IpcHandles next() const;

 private:
  test::Process process_;
};

// torch keeps a handle open only while a tensor in its block is alive.
class IpcTensor {
 public:
  explicit IpcTensor(const IpcHandles& handles);
  IpcTensor(const IpcTensor&) = delete;
  IpcTensor& operator=(const IpcTensor&) = delete;
  ~IpcTensor();

 private:
  CUdeviceptr address_ = 0;
};

}  // namespace tensord::bench
