#include "common/gpu/release.h"

#include <atomic>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/const_init.h"
#include "absl/synchronization/mutex.h"
#include "common/gpu/await.h"

namespace zerod::gpu {

absl::Status Release(std::shared_ptr<const void> owner, absl::Duration timeout,
                     const std::function<absl::Status()>& check) {
  if (!owner) return absl::OkStatus();
  const auto is_gone = std::make_shared<std::atomic<bool>>(false);
  try {
    std::thread([owner = std::move(owner), is_gone]() mutable {
      owner.reset();
      *is_gone = true;
    }).detach();
  } catch (const std::system_error&) {  // Out of threads: it was dropped on this one.
    return absl::OkStatus();
  }
  return Await([is_gone] { return is_gone->load(); }, timeout, check);
}

void Abandon(std::shared_ptr<const void> owner) {
  if (!owner) return;
  static absl::Mutex mutex(absl::kConstInit);
  static auto& kept = *new std::vector<std::shared_ptr<const void>>;
  absl::MutexLock lock(&mutex);
  kept.push_back(std::move(owner));
}

}  // namespace zerod::gpu
