#include "gpu_producers.hpp"

#include <tensord/tensord.hpp>

#include <boost/algorithm/hex.hpp>
#include <cstring>
#include <sstream>

namespace tensord::bench {
namespace {

// Lines: the descriptor of the parent's Line, and the order.
constexpr const char* kProducerOrder = "TENSORD_BENCH_PRODUCER";

bool is_asked(const test::Line& parent) { return parent.receive() != "<closed>"; }

void produce_on_channel(const test::Line& parent, const std::string& socket, std::int64_t bytes) {
  const Client client = connect({.socket = socket});
  const Sender sender = client.sender("batches");
  while (is_asked(parent)) sender.send(client.empty({bytes}, DType::uint8, {.device = "cuda:0"}));
}

// One block stands for torch's caching allocator.
void produce_handles(const test::Line& parent, std::uint64_t bytes) {
  CUdeviceptr block = 0;
  CUDA(cuMemAlloc_v2, &block, bytes);
  CUevent written = nullptr;
  while (is_asked(parent)) {
    if (written != nullptr) CUDA(cuEventDestroy_v2, written);
    IpcHandles handles{};
    CUDA(cuIpcGetMemHandle, &handles.memory, block);
    CUDA(cuEventCreate, &written, CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS | CU_EVENT_BLOCKING_SYNC);
    CUDA(cuEventRecord, written, nullptr);
    CUDA(cuIpcGetEventHandle, &handles.written, written);
    parent.send(boost::algorithm::hex(std::string(reinterpret_cast<const char*>(&handles), sizeof handles)));
  }
}

}  // namespace

test::Process start_producer(const std::vector<std::string>& order) {
  return test::Process([&](const test::Line& parent) {
    std::string lines = cat(::dup(parent.descriptor()), "\n");
    for (const std::string& word : order) lines += word + "\n";
    ::setenv(kProducerOrder, lines.c_str(), 1);
    ::execl("/proc/self/exe", "producer", nullptr);
    fail_errno("cannot run this program again");
  });
}

void produce_if_asked() {
  const char* order = std::getenv(kProducerOrder);
  if (order == nullptr) return;
  std::istringstream text(order);
  std::vector<std::string> words;
  for (std::string word; std::getline(text, word);) words.push_back(word);
  const test::Line parent(Fd(std::stoi(words.at(0))));
  const test::OnGpu context;
  if (words.at(1) == "ipc") {
    produce_handles(parent, std::stoull(words.at(2)));
  } else {
    produce_on_channel(parent, words.at(2), std::stoll(words.at(3)));
  }
  ::_exit(0);
}

IpcHandles IpcProducer::next() const {
  process_.send();
  const std::string bytes = boost::algorithm::unhex(process_.receive());
  IpcHandles handles{};
  std::memcpy(&handles, bytes.data(), std::min(bytes.size(), sizeof handles));
  return handles;
}

IpcTensor::IpcTensor(const IpcHandles& handles) {
  CUDA(cuIpcOpenMemHandle_v2, &address_, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  CUevent written = nullptr;
  CUDA(cuIpcOpenEventHandle, &written, handles.written);
  CUDA(cuStreamWaitEvent, nullptr, written, 0);
  CUDA(cuEventDestroy_v2, written);
}

IpcTensor::~IpcTensor() {
  CUDA_FUNCTION(cuStreamSynchronize)(nullptr);
  CUDA_FUNCTION(cuIpcCloseMemHandle)(address_);
}

}  // namespace tensord::bench
