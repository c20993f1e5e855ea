#include "client/read_ahead.h"

#include <algorithm>
#include <utility>

#include "common/os/host.h"

namespace zerod::client {
namespace {

// A load needs memory for each whole piece, and sends one on while two are being read. A check
// needs almost no memory.
constexpr int kBuffersOfLoad = 3;
constexpr int kMostBuffersOfCheck = 8;

}  // namespace

ReadAhead::ReadAhead(Storage& storage, std::shared_ptr<const checkpoint::Reader> reader,
                     std::vector<checkpoint::TypedPiece> pieces, Purpose purpose)
    : storage_(storage),
      reader_(std::move(reader)),
      pieces_(std::move(pieces)),
      purpose_(purpose),
      buffers_(purpose == Purpose::kLoad ? kBuffersOfLoad
                                         : std::min(2 * UsableCpus(), kMostBuffersOfCheck)) {
  // Buffers that grew on many threads would leave their old memory with each thread's allocator.
  size_t size_bytes = 0;
  if (purpose == Purpose::kLoad) {
    for (const auto& piece : pieces_) size_bytes = std::max(size_bytes, piece.SizeBytes());
  }
  std::ranges::generate(buffers_, [&] { return std::make_shared<Buffer>(size_bytes); });
}

absl::StatusOr<std::span<const std::byte>> ReadAhead::Next() {
  for (; started_ < pieces_.size() && reads_.size() < buffers_.size(); ++started_) {
    // One thread opens a file and parses its header for all.
    if (!reads_.empty() && !opened_files_.contains(pieces_[started_].piece->file)) break;
    const auto read = [reader = reader_, piece = pieces_[started_], purpose = purpose_,
                       buffer = buffers_[started_ % buffers_.size()]]() -> Values {
      if (purpose == Purpose::kLoad) return reader->Read(piece, *buffer);
      ZEROD_RETURN_IF_ERROR(reader->Check(piece, *buffer));
      return std::span<const std::byte>();
    };
    ZEROD_ASSIGN_OR_RETURN(Storage::Pending<Values> pending, storage_.Start(read));
    reads_.push_back(std::move(pending));
  }
  ZEROD_ASSIGN_OR_RETURN(const auto values, storage_.Await(reads_.front()));
  opened_files_.insert(pieces_[started_ - reads_.size()].piece->file);
  reads_.pop_front();
  return values;
}

}  // namespace zerod::client
