#include "server/tiers/gpus.h"

#include <algorithm>

#include "common/footprint.h"
#include "common/gpu/await.h"
#include "common/status.h"
#include "common/text.h"
#include "server/log.h"
#include "server/tiers/peer_access.h"

namespace zerod::server {
namespace {

absl::StatusOr<gpu::Gpu*> FindGpu(const std::vector<gpu::Gpu*>& all, const std::string& name) {
  std::string known;
  for (gpu::Gpu* gpu : all) {
    const gpu::Gpu::Identity& identity = gpu->identity();
    if (name == identity.uuid || name == std::to_string(identity.ordinal)) return gpu;
    absl::StrAppend(&known, known.empty() ? "" : ", ", identity.ordinal, " (", identity.uuid, ")");
  }
  return Invalid("there is no GPU '", name, "'; this process sees ", known);
}

// Fails unless the GPU gets through a new, empty stream in that time.
absl::Status Ping(gpu::Gpu& gpu, absl::Duration timeout) {
  ZEROD_ASSIGN_OR_RETURN(const std::unique_ptr<gpu::Stream> stream, gpu.NewStream());
  ZEROD_ASSIGN_OR_RETURN(const gpu::Event event, stream->Record());
  return gpu::Await(event, timeout);
}

// An error may be transient, or come from the other GPU of a copy, so this asks without waiting.
bool IsBroken(gpu::Gpu& gpu) { return absl::IsInternal(Ping(gpu, absl::ZeroDuration())); }

}  // namespace

Card::Card(gpu::Gpu& gpu, uint64_t budget_bytes, absl::Duration release_timeout)
    : gpu(gpu),
      budget_bytes(budget_bytes),
      release_timeout(release_timeout),
      buffers(GpuBuffersBytes(budget_bytes), "--gpu-memory for transfers"),
      state(budget_bytes - buffers.limit_bytes(), "--gpu-memory for state") {}

absl::Status Card::Note(absl::Status result) {
  if (absl::IsDeadlineExceeded(result)) hangs = true;
  const bool is_failure =
      absl::IsDeadlineExceeded(result) || (absl::IsInternal(result) && IsBroken(gpu));
  if (!is_failure || has_failed.exchange(true)) return result;
  Log(LogLevel::kError, gpu.Name(), " has failed (", result.message(),
      "); it gets no more jobs until this daemon is restarted");
  return result;
}

bool Card::Hangs() {
  if (!hangs) Note(Ping(gpu, gpu::kWorkTimeout)).IgnoreError();
  return hangs;
}

void Card::Release(gpu::Memory memory) {
  if (hangs) return gpu::Abandon(std::move(memory));
  Note(gpu::Release(std::move(memory), release_timeout)).IgnoreError();
}

absl::Status Card::Zero(gpu::Stream& stream, std::span<std::byte> memory) {
  ZEROD_RETURN_IF_ERROR(Note(stream.Zero(memory.data(), memory.size())));
  return Note(gpu::Await(stream));
}

std::vector<std::string> Gpus::PciAddresses() const {
  std::vector<std::string> addresses;
  addresses.reserve(cards_.size());
  for (const Card& card : cards_) addresses.push_back(card.gpu.identity().pci_address);
  return addresses;
}

std::vector<uint32_t> Gpus::Failed() const {
  std::vector<uint32_t> failed;
  for (uint32_t index = 0; index < cards_.size(); ++index) {
    if (cards_[index].has_failed) failed.push_back(index);
  }
  return failed;
}

size_t Gpus::CountHung() const {
  return std::ranges::count_if(cards_, [](const Card& card) { return card.hangs.load(); });
}

absl::StatusOr<std::unique_ptr<Gpus>> Gpus::Open(const GpuOptions& options) {
  std::unique_ptr<Gpus> gpus(new Gpus(options));
  const std::vector<uint64_t>& budgets = options.budget_bytes;
  if (budgets.size() > 1 && budgets.size() != options.devices.size()) {
    return Invalid("--gpu-memory has ", budgets.size(), " sizes for ", options.devices.size(),
                   " GPUs; give one for all, or one for each");
  }
  if (options.devices.empty()) return gpus;
  ZEROD_ASSIGN_OR_RETURN(const std::vector<gpu::Gpu*> all, options.runtime->Gpus());
  for (size_t index = 0; index < options.devices.size(); ++index) {
    const std::string& name = options.devices[index];
    ZEROD_ASSIGN_OR_RETURN(gpu::Gpu* const gpu, FindGpu(all, name));
    if (std::ranges::any_of(gpus->cards_, [gpu](const Card& card) { return &card.gpu == gpu; })) {
      return Invalid(gpu->Name(), " is named twice");
    }
    const uint64_t total_bytes = gpu->identity().total_bytes;
    const uint64_t budget = budgets.empty() ? total_bytes : budgets[index % budgets.size()];
    if (budget > total_bytes) {
      return Invalid("--gpu-memory is ", FormatBytes(budget), ", but ", gpu->Name(), " has only ",
                     FormatBytes(total_bytes));
    }
    const absl::Status usable = gpu->NewStream().status();
    if (options.skips_unusable && absl::IsFailedPrecondition(usable)) {
      Log(LogLevel::kWarning, gpu->Name(), " will hold no state: ", usable.message());
      continue;
    }
    ZEROD_RETURN_IF_ERROR(usable);
    gpus->cards_.emplace_back(*gpu, budget, options.release_timeout);
  }
  ConnectPeers(gpus->cards_);
  if (!options.nccl_library.empty()) ZEROD_RETURN_IF_ERROR(gpus->LoadNccl().status());
  return gpus;
}

}  // namespace zerod::server
