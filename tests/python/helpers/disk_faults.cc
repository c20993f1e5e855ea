// A library for LD_PRELOAD that makes file operations under one directory go wrong. disk_faults.py
// builds it, and steers it through a shared file.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <string>

namespace {

enum Fault : int64_t { kNone, kError, kKill, kShort, kHold, kErrors, kSlow, kHoldOne };
enum Kind : int64_t { kRead = 1, kWrite = 2, kOther = 4, kRemove = 8, kStream = 16 };

struct Plan {
  std::atomic<int64_t> fault;
  std::atomic<int64_t> kinds;
  std::atomic<int64_t> error;
  std::atomic<int64_t> countdown;  // a fault that strikes once does so when this is at 0
  std::atomic<int64_t> struck;
};

Plan* plan = nullptr;
const char* directory = nullptr;
int trace = -1;

// Makes a system call fail, also where the C library makes it.
void Block(uint32_t call, uint32_t error) {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    std::abort();
  }
}

[[gnu::constructor]] void Start() {
  const int file = open(std::getenv("FAULTS_PLAN"), O_RDWR);
  plan =
      static_cast<Plan*>(mmap(nullptr, sizeof(Plan), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  directory = std::getenv("FAULTS_DIRECTORY");
  trace = open(std::getenv("FAULTS_TRACE"), O_WRONLY | O_APPEND);
  // As the default profile of Docker does.
  if (std::getenv("FAULTS_BLOCK_IO_URING") != nullptr) Block(SYS_io_uring_setup, EPERM);
  // As NFS version 3 and most FUSE mounts do.
  if (std::getenv("FAULTS_NO_FALLOCATE") != nullptr) Block(SYS_fallocate, EOPNOTSUPP);
}

std::string PathOf(int fd) {
  std::string path(4096, 0);
  const std::string link = "/proc/self/fd/" + std::to_string(fd);
  path.resize(std::max<ssize_t>(0, readlink(link.c_str(), path.data(), path.size())));
  return path;
}

bool IsFaulty(const std::string& path) { return plan != nullptr && path.starts_with(directory); }

// What befalls this operation. With kError, errno is set.
Fault Befall(Kind kind, const char* verb, int fd, const char* name = nullptr) {
  const std::string path = PathOf(fd);
  if (!IsFaulty(path)) return kNone;
  const std::string line =
      verb + (" " + path) + (name != nullptr ? "/" + std::string(name) : "") + "\n";
  if ((kind == kWrite || kind == kOther) && write(trace, line.data(), line.size()) < 0)
    std::abort();
  if (struct stat info{}; kind == kRead && fstat(fd, &info) == 0 && (info.st_mode & S_ISVTX) != 0) {
    errno = EIO;
    return kError;
  }
  const auto fault = static_cast<Fault>(plan->fault.load());
  if (fault == kNone || (plan->kinds & kind) == 0) return kNone;
  const bool strikes_once = fault == kError || fault == kKill || fault == kHoldOne;
  if (strikes_once && plan->countdown-- != 0) return kNone;
  if (fault == kErrors && plan->countdown-- > 0) return kNone;
  ++plan->struck;
  if (fault == kKill) raise(SIGKILL);
  if (fault == kSlow) usleep(500'000);
  const bool holds = fault == kHold || fault == kHoldOne;
  for (int waited_ms = 0; holds && plan->fault == fault && waited_ms < 120'000; waited_ms += 10) {
    usleep(10'000);
  }
  errno = static_cast<int>(plan->error);
  return fault == kErrors ? kError : fault;
}

template <typename... Arguments>
ssize_t Real(const char* name, Arguments... arguments) {
  return reinterpret_cast<ssize_t (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

template <typename... Arguments>
int Unless(Fault fault, const char* name, Arguments... arguments) {
  if (fault == kError) return -1;
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

// Whole pages, as O_DIRECT needs.
size_t Allowed(Fault fault, size_t size) {
  constexpr size_t kPage = 4096;
  return fault == kShort && size >= 2 * kPage ? size / 2 / kPage * kPage : size;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pread(int fd, void* bytes, size_t size, off_t offset) {
  const Fault fault = Befall(kRead, "read", fd);
  return fault == kError ? -1 : Real("pread", fd, bytes, Allowed(fault, size), offset);
}

ssize_t read(int fd, void* bytes, size_t size) {
  const bool is_armed = plan != nullptr && (plan->kinds & kStream) != 0;
  if (is_armed && Befall(kStream, "read", fd) == kError) return -1;
  return syscall(SYS_read, fd, bytes, size);
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  const Fault fault = Befall(kWrite, "write", fd);
  return fault == kError ? -1 : Real("pwrite", fd, bytes, Allowed(fault, size), offset);
}

int fsync(int fd) { return Unless(Befall(kOther, "sync", fd), "fsync", fd); }

int fallocate(int fd, int mode, off_t offset, off_t size) {
  return Unless(Befall(kOther, "allocate", fd), "fallocate", fd, mode, offset, size);
}

// Under the directory, locks follow the rules of NFS, or with FAULTS_NO_LOCKS are not available.
int flock(int fd, int operation) noexcept {
  if (struct stat info{}; IsFaulty(PathOf(fd)) && fstat(fd, &info) == 0) {
    if (!S_ISREG(info.st_mode)) {
      // NFS locks a directory on each host alone.
      const bool is_alone = std::getenv("FAULTS_OWN_HOST") != nullptr;
      return is_alone ? 0 : Unless(kNone, "flock", fd, operation);
    }
    const bool has_locks = std::getenv("FAULTS_NO_LOCKS") == nullptr;
    const bool is_writable = (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
    if (!has_locks || ((operation & LOCK_EX) != 0 && !is_writable)) {
      errno = has_locks ? EBADF : ENOLCK;
      return -1;
    }
  }
  return Unless(kNone, "flock", fd, operation);
}

int fstatfs(int fd, struct statfs* info) noexcept {
  const int result = Unless(kNone, "fstatfs", fd, info);
  if (std::getenv("FAULTS_OWN_HOST") != nullptr && IsFaulty(PathOf(fd))) {
    info->f_type = NFS_SUPER_MAGIC;
  }
  return result;
}

// No program can set back a file's time of change, so here it follows that of its last write.
int fstatat(int fd, const char* name, struct stat* info, int flags) noexcept {
  const int result = Unless(kNone, "fstatat", fd, name, info, flags);
  if (result == 0 && IsFaulty(PathOf(fd))) info->st_ctim = info->st_mtim;
  return result;
}

int ftruncate(int fd, off_t size) noexcept {
  return Unless(Befall(kOther, "truncate", fd), "ftruncate", fd, size);
}

int mkdirat(int fd, const char* name, mode_t mode) noexcept {
  return Unless(Befall(kOther, "mkdir", fd, name), "mkdirat", fd, name, mode);
}

int renameat(int from_fd, const char* from, int to_fd, const char* to) noexcept {
  return Unless(Befall(kOther, "rename", to_fd, to), "renameat", from_fd, from, to_fd, to);
}

int unlinkat(int fd, const char* name, int flags) noexcept {
  return Unless(Befall(kRemove, "remove", fd, name), "unlinkat", fd, name, flags);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
