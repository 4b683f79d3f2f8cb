// Lending the pool's memory to another process, which maps the same pages.
//
// CUDA exports a page as a file descriptor. The sender has a thread that hands those out over a Unix socket, one at a
// time, to processes of the same user that know an offer's random token. Taking them with `pidfd_getfd` would need the
// right to trace the sender, which Ubuntu and Docker withhold, and would keep one open for each page.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <set>
#include <thread>

#include "driver.h"

namespace highwater {

#define HIGHWATER_CALL(function, ...)                                                                    \
  if (CUresult status = HIGHWATER_DRIVER(function)(__VA_ARGS__); status != CUDA_SUCCESS)                 \
  TORCH_CHECK(false, "highwater cannot share this tensor, since " #function " gave error ", int(status), \
              ": send a CPU tensor")

using Token = std::array<uint64_t, 2>;

inline Token new_token() {
  Token token;
  TORCH_CHECK(getrandom(&token, sizeof token, 0) == sizeof token, "getrandom: ", std::strerror(errno));
  return token;
}

// What PyTorch sends to the receiver. PyTorch's own handles start with a small version, and it refuses this one.
struct Handle {
  static constexpr char MAGIC[8] = "hwater1";

  char magic[8];
  Token server, offer;
  // Of the pages that the tensor lies in, or 0 for a block.
  uint64_t bytes;
  cudaIpcMemHandle_t block;
};

struct PageRequest {
  Token offer;
  uint64_t offset;
};

struct Descriptor {
  int number;
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor &) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

// A page's size, and beside it its descriptor.
struct PageMessage {
  uint64_t bytes = 0;
  iovec data{&bytes, sizeof bytes};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};

  PageMessage() {
    header.msg_iov = &data, header.msg_iovlen = 1;
    header.msg_control = control, header.msg_controllen = sizeof control;
  }
};

// Binds or connects, in the abstract namespace, which leaves no file behind.
inline bool reach(int (*call)(int, const sockaddr *, socklen_t), int socket, Token server) {
  sockaddr_un name{AF_UNIX, {}};
  std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "highwater-%016lx%016lx", server[0], server[1]);
  return call(socket, reinterpret_cast<sockaddr *>(&name), sizeof name) == 0;
}

inline int new_socket() { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); }

// The other process may have been stopped.
inline void limit_patience(int socket, time_t seconds) {
  timeval patience{seconds, 0};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
}

inline bool is_same_user(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// Passes the size and descriptor of the page that starts at `address` to `use`.
template <class Use>
void export_page(CUdeviceptr address, Use use) {
  CUdeviceptr start;
  size_t bytes;
  CUmemGenericAllocationHandle page;
  Descriptor descriptor(-1);
  HIGHWATER_CALL(cuMemGetAddressRange, &start, &bytes, address);
  HIGHWATER_CALL(cuMemRetainAllocationHandle, &page, reinterpret_cast<void *>(address));
  auto release = c10::make_scope_exit([&] { HIGHWATER_DRIVER(cuMemRelease)(page); });
  HIGHWATER_CALL(cuMemExportToShareableHandle, &descriptor.number, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  use(bytes, descriptor.number);
}

class Server {
 public:
  struct Pages {
    c10::DeviceIndex device;
    CUdeviceptr start;
    uint64_t bytes;
  };

  const Token name = new_token();
  // Held while a page is exported, so that it is not freed meanwhile.
  std::mutex mutex;
  std::map<Token, Pages> offers;

  static Server &get() {
    static auto *server = new Server;
    return *server;
  }

 private:
  Server() {
    TORCH_CHECK(reach(bind, listener_.number, name) && listen(listener_.number, SOMAXCONN) == 0,
                "highwater cannot listen for the processes that receive tensors: ", std::strerror(errno));
    std::thread([this] {
      for (;;) {
        Descriptor receiver(accept4(listener_.number, nullptr, nullptr, SOCK_CLOEXEC));
        // As when the process has no descriptor to spare.
        if (receiver.number < 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
        if (is_same_user(receiver.number)) serve(receiver.number);
      }
    }).detach();
  }

  // The receiver learns of a failure by the end of the connection.
  void serve(int receiver) try {
    limit_patience(receiver, 10);
    for (PageRequest request; TEMP_FAILURE_RETRY(recv(receiver, &request, sizeof request, 0)) == sizeof request;) {
      std::lock_guard lock(mutex);
      auto [device, start, bytes] = offers.at(request.offer);
      if (request.offset >= bytes) return;
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      C10_CUDA_CHECK(cudaSetDevice(device));
      export_page(start + request.offset, [&](size_t page_bytes, int descriptor) {
        PageMessage message;
        message.bytes = page_bytes;
        cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        rights->cmsg_len = CMSG_LEN(sizeof descriptor), rights->cmsg_level = SOL_SOCKET, rights->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
        TORCH_CHECK(sendmsg(receiver, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) > 0);
      });
    }
  } catch (const std::exception &) {
  }

  Descriptor listener_{new_socket()};
};

// Other processes may map an allocation while this lives.
class Offer {
 public:
  Handle handle{};
  // Of the allocation in what the receiver maps.
  ptrdiff_t offset;

  Offer(c10::DeviceIndex device, void *allocation, size_t bytes) {
    c10::cuda::CUDAGuard guard(device);
    // The driver's calls need a current context, and a queue's own thread has none.
    C10_CUDA_CHECK(cudaSetDevice(device));
    auto address = reinterpret_cast<CUdeviceptr>(allocation);
    CUdeviceptr first, last;
    size_t first_bytes, last_bytes;
    HIGHWATER_CALL(cuMemGetAddressRange, &first, &first_bytes, address);
    HIGHWATER_CALL(cuMemGetAddressRange, &last, &last_bytes, address + bytes - 1);
    std::memcpy(handle.magic, Handle::MAGIC, sizeof handle.magic);
    handle.offer = new_token();
    offset = address - first;
    // Only a block has a handle of this kind.
    if (cudaIpcGetMemHandle(&handle.block, reinterpret_cast<void *>(first)) == cudaSuccess) return;
    (void)cudaGetLastError();
    // Tried now, so that the sender hears if this driver cannot export.
    export_page(first, [](size_t, int) {});
    auto &server = Server::get();
    std::lock_guard lock(server.mutex);
    server.offers[handle.offer] = {device, first, last + last_bytes - first};
    handle.server = server.name;
    handle.bytes = last + last_bytes - first;
  }

  Offer(const Offer &) = delete;

  ~Offer() {
    if (handle.bytes == 0) return;
    std::lock_guard lock(Server::get().mutex);
    Server::get().offers.erase(handle.offer);
  }
};

// Another process's pages, mapped side by side for the current device and its peers.
class Borrowed {
 public:
  CUdeviceptr start = 0;

  explicit Borrowed(uint64_t bytes) : bytes_(bytes) {
    // The driver's calls need a current context.
    C10_CUDA_CHECK(cudaSetDevice(device_));
    HIGHWATER_CALL(cuMemAddressReserve, &start, bytes, 0, 0, 0);
  }

  Borrowed(const Borrowed &) = delete;

  void map(const Handle &handle) {
    static constexpr auto GONE =
        "highwater cannot reach the memory of a tensor from another process. The sender must "
        "still be running, as the same user and in the same network namespace";
    Descriptor sender(new_socket());
    limit_patience(sender.number, 60);
    TORCH_CHECK(reach(connect, sender.number, handle.server) && is_same_user(sender.number), GONE);
    for (PageRequest request{handle.offer, 0}; request.offset < bytes_; request.offset += page_bytes_.back()) {
      PageMessage message;
      TORCH_CHECK(TEMP_FAILURE_RETRY(send(sender.number, &request, sizeof request, MSG_NOSIGNAL)) > 0, GONE);
      bool has_come = TEMP_FAILURE_RETRY(recvmsg(sender.number, &message.header, MSG_CMSG_CLOEXEC)) > 0;
      TORCH_CHECK(has_come && CMSG_FIRSTHDR(&message.header), GONE);
      Descriptor descriptor(-1);
      std::memcpy(&descriptor.number, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof descriptor.number);
      CUmemGenericAllocationHandle page;
      HIGHWATER_CALL(cuMemImportFromShareableHandle, &page, reinterpret_cast<void *>(intptr_t(descriptor.number)),
                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
      // The mapping keeps the page.
      auto release = c10::make_scope_exit([&] { HIGHWATER_DRIVER(cuMemRelease)(page); });
      HIGHWATER_CALL(cuMemMap, start + request.offset, message.bytes, 0, page, 0);
      page_bytes_.push_back(message.bytes);
    }
    grant(device_);
    std::lock_guard lock(all().mutex);
    for (auto [peer, owner] : all().links)
      if (owner == device_) grant(peer);
    all().mapped.insert(this);
  }

  // The peer access that PyTorch enables leaves out pages.
  static void enable_peer_access(c10::DeviceIndex peer, c10::DeviceIndex owner) {
    std::lock_guard lock(all().mutex);
    if (!all().links.emplace(peer, owner).second) return;
    for (auto *borrowed : all().mapped)
      if (borrowed->device_ == owner) borrowed->grant(peer);
  }

  ~Borrowed() {
    {
      std::lock_guard lock(all().mutex);
      all().mapped.erase(this);
    }
    try {
      c10::cuda::CUDAGuard guard(device_);
      // Unmapping does not wait for queued work.
      C10_CUDA_CHECK(cudaDeviceSynchronize());
      CUdeviceptr page = start;
      for (size_t bytes : page_bytes_) HIGHWATER_DRIVER(cuMemUnmap)(std::exchange(page, page + bytes), bytes);
      HIGHWATER_DRIVER(cuMemAddressFree)(start, bytes_);
    } catch (const std::exception &) {
      // They stay mapped until the process ends, which it may be doing.
    }
  }

 private:
  struct All {
    std::mutex mutex;
    std::set<Borrowed *> mapped;
    std::set<std::pair<c10::DeviceIndex, c10::DeviceIndex>> links;
  };

  static All &all() {
    static auto *all = new All;
    return *all;
  }

  void grant(c10::DeviceIndex device) {
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    HIGHWATER_CALL(cuMemSetAccess, start, bytes_, &access, 1);
  }

  const c10::DeviceIndex device_ = c10::cuda::current_device();
  const uint64_t bytes_;
  std::vector<size_t> page_bytes_;
};

// Null if the handle is PyTorch's own.
inline std::shared_ptr<void> borrow(const std::string &sent) {
  Handle handle;
  if (sent.size() != sizeof handle || std::memcmp(sent.data(), Handle::MAGIC, sizeof handle.magic) != 0) return nullptr;
  std::memcpy(&handle, sent.data(), sizeof handle);
  if (handle.bytes == 0) {
    void *block;
    C10_CUDA_CHECK(cudaIpcOpenMemHandle(&block, handle.block, cudaIpcMemLazyEnablePeerAccess));
    return {block, [device = c10::cuda::current_device()](void *block) {
              c10::cuda::CUDAGuard guard(device);
              C10_CUDA_CHECK_WARN(cudaIpcCloseMemHandle(block));
            }};
  }
  auto pages = std::make_shared<Borrowed>(handle.bytes);
  pages->map(handle);
  return {pages, reinterpret_cast<void *>(pages->start)};
}

}  // namespace highwater
