#include "common/gpu/nccl_library.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace zerod::gpu {
namespace {

constexpr char kSoname[] = "libnccl.so.2";

// The part of NCCL's ABI that is used here.
namespace abi {

enum class Result : int {
  kSuccess = 0,
  kUnhandledCudaError = 1,
  kInternalError = 3,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kInProgress = 7,
};

constexpr int kUint8 = 1;

struct Comm;

struct UniqueId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as of 2.14.3, the first with `blocking`. Later versions read `size` bytes, and take
// defaults for the fields that `version` did not have.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = 21403;
  int blocking = 0;
  int padding = INT_MIN;  // "not set", since later versions have a field here
};

struct Functions {
  Result (*get_version)(int* version);
  const char* (*get_error_string)(Result result);
  const char* (*get_last_error)(Comm* comm);
  Result (*get_unique_id)(UniqueId* id);
  Result (*init_rank_config)(Comm** comm, int ranks, UniqueId id, int rank, Config* config);
  Result (*get_async_error)(Comm* comm, Result* state);
  Result (*abort)(Comm* comm);
  Result (*send)(const void* values, size_t count, int type, int peer, Comm* comm, void* stream);
  Result (*recv)(void* values, size_t count, int type, int peer, Comm* comm, void* stream);
};

}  // namespace abi

absl::StatusCode CodeOf(abi::Result result) {
  switch (result) {
    case abi::Result::kUnhandledCudaError:
    case abi::Result::kInternalError:
      return absl::StatusCode::kInternal;
    case abi::Result::kInvalidArgument:
    case abi::Result::kInvalidUsage:
      return absl::StatusCode::kFailedPrecondition;
    default:  // a system error, a remote error or a timeout
      return absl::StatusCode::kUnavailable;
  }
}

// ncclInProgress is no error.
absl::Status Check(const abi::Functions& nccl, const char* doing, abi::Result result) {
  if (result == abi::Result::kSuccess || result == abi::Result::kInProgress) {
    return absl::OkStatus();
  }
  // NCCL keeps one last warning for the whole process, so it may be about something else.
  const char* warning = nccl.get_last_error(nullptr);
  const bool warned = warning != nullptr && *warning != '\0';
  return Fail(CodeOf(result), "NCCL failed to ", doing, ": ", nccl.get_error_string(result),
              warned ? absl::StrCat("; its last warning: ", warning) : "");
}

// The variable overrides a communicator's own configuration.
absl::Status CheckNonBlocking() {
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking == nullptr || std::strtoll(blocking, nullptr, 0) != 1) return absl::OkStatus();
  return Refused(
      "NCCL_COMM_BLOCKING=1 would make NCCL wait forever for a lost peer; unset it, or use another "
      "transport");
}

class LibraryCommunicator final : public Communicator {
 public:
  LibraryCommunicator(const abi::Functions& nccl, OnGpu on_gpu, const Gpu& gpu, int rank)
      : nccl_(nccl), on_gpu_(on_gpu), gpu_(gpu), peer_(1 - rank) {}
  LibraryCommunicator(const LibraryCommunicator&) = delete;
  LibraryCommunicator& operator=(const LibraryCommunicator&) = delete;

  // ncclCommAbort stops and joins a call that is in progress, the initialization too. Once CUDA has
  // shut down, at the process's exit, the communicator is left as it is.
  ~LibraryCommunicator() override {
    if (comm_ != nullptr) Call("abort", [&] { return nccl_.abort(comm_); }).IgnoreError();
  }

  absl::Status Start(const abi::UniqueId& id) {
    abi::Config config;
    return Call("connect",
                [&] { return nccl_.init_rank_config(&comm_, 2, id, 1 - peer_, &config); });
  }

  absl::Status Send(std::span<const std::byte> values, Stream& stream) override {
    return Call("send", [&] {
      return nccl_.send(values.data(), values.size(), abi::kUint8, peer_, comm_, stream.native());
    });
  }

  absl::Status Receive(std::span<std::byte> values, Stream& stream) override {
    return Call("receive", [&] {
      return nccl_.recv(values.data(), values.size(), abi::kUint8, peer_, comm_, stream.native());
    });
  }

  absl::StatusOr<bool> Poll() override {
    abi::Result state = abi::Result::kSuccess;
    ZEROD_RETURN_IF_ERROR(Call(doing_, [&] {
      const abi::Result asked = nccl_.get_async_error(comm_, &state);
      if (asked != abi::Result::kSuccess) state = asked;
      return state;
    }));
    return state == abi::Result::kSuccess;
  }

 private:
  absl::Status Call(const char* doing, absl::FunctionRef<abi::Result()> call) {
    doing_ = doing;
    return on_gpu_(gpu_, [&] { return Check(nccl_, doing, call()); });
  }

  const abi::Functions& nccl_;
  const OnGpu on_gpu_;
  const Gpu& gpu_;
  const int peer_;
  abi::Comm* comm_ = nullptr;
  const char* doing_ = "";  // what an error that Poll finds is about
};

class Library final : public Nccl {
 public:
  Library(const abi::Functions& nccl, int version, OnGpu on_gpu)
      : nccl_(nccl), version_(version), on_gpu_(on_gpu) {}

  std::string Version() const override {
    return absl::StrCat(version_ / 10000, ".", version_ / 100 % 100, ".", version_ % 100);
  }

  std::string HostId() const override {
    const char* id = std::getenv("NCCL_HOSTID");
    return id == nullptr ? "" : id;
  }

  absl::StatusOr<std::string> NewId() override {
    abi::UniqueId id{};
    ZEROD_RETURN_IF_ERROR(Check(nccl_, "make an id", nccl_.get_unique_id(&id)));
    return std::string(id.bytes.begin(), id.bytes.end());
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(Gpu& gpu, const std::string& id,
                                                        int rank) override {
    abi::UniqueId unique_id{};
    if (id.size() != unique_id.bytes.size()) {
      return Invalid("an NCCL id has ", unique_id.bytes.size(), " bytes, not ", id.size());
    }
    std::copy(id.begin(), id.end(), unique_id.bytes.begin());
    ZEROD_RETURN_IF_ERROR(CheckNonBlocking());
    auto communicator = std::make_unique<LibraryCommunicator>(nccl_, on_gpu_, gpu, rank);
    ZEROD_RETURN_IF_ERROR(communicator->Start(unique_id));
    return communicator;
  }

 private:
  const abi::Functions nccl_;
  const int version_;
  const OnGpu on_gpu_;
};

// Lists the copies that pip has installed for PyTorch beside this program, and then the system's.
std::vector<std::string> DefaultPaths() {
  namespace fs = std::filesystem;
  std::vector<std::string> paths;
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  if (!error) {
    for (fs::directory_iterator entry(prefix / "lib", error), end; !error && entry != end;
         entry.increment(error)) {
      if (!entry->path().filename().string().starts_with("python3")) continue;
      const fs::path path = entry->path() / "site-packages/nvidia/nccl/lib" / kSoname;
      if (std::error_code ignored; fs::exists(path, ignored)) paths.push_back(path);
    }
  }
  std::sort(paths.begin(), paths.end());
  paths.emplace_back(kSoname);
  return paths;
}

absl::StatusOr<void*> Open(const std::string& path) {
  if (path.empty()) {
    if (void* loaded = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  }
  std::vector<std::string> failures;
  for (const std::string& candidate : path.empty() ? DefaultPaths() : std::vector{path}) {
    if (void* library = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    failures.emplace_back(dlerror());
  }
  return Refused("cannot load NCCL: ", absl::StrJoin(failures, "; "),
                 path.empty() ? "; install PyTorch for CUDA beside this program, or give the path "
                                "of the library that the trainers use"
                              : "");
}

template <typename Function>
absl::Status Find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function != nullptr) return absl::OkStatus();
  return Refused("cannot load NCCL, of which 2.14.3 or newer is needed: ", dlerror());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Nccl>> LoadNcclLibrary(const std::string& path, OnGpu on_gpu) {
  ZEROD_RETURN_IF_ERROR(CheckNonBlocking());
  ZEROD_ASSIGN_OR_RETURN(void* library, Open(path));
  abi::Functions nccl{};
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclGetVersion", nccl.get_version));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclGetErrorString", nccl.get_error_string));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclGetLastError", nccl.get_last_error));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclGetUniqueId", nccl.get_unique_id));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclCommInitRankConfig", nccl.init_rank_config));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclCommGetAsyncError", nccl.get_async_error));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclCommAbort", nccl.abort));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclSend", nccl.send));
  ZEROD_RETURN_IF_ERROR(Find(library, "ncclRecv", nccl.recv));
  int version = 0;
  ZEROD_RETURN_IF_ERROR(Check(nccl, "give its version", nccl.get_version(&version)));
  return std::make_unique<Library>(nccl, version, on_gpu);
}

}  // namespace zerod::gpu
