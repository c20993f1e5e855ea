#include "client/read_ahead.h"

#include <algorithm>
#include <utility>

#include "common/os/host.h"

namespace zerod::client {
namespace {

// A load needs memory for each whole piece, and two readers keep up with the one thread that sends
// the values on. A check needs almost no memory.
constexpr int kPiecesOfLoad = 3;
constexpr int kMostPiecesOfCheck = 8;

}  // namespace

ReadAhead::ReadAhead(Storage& storage, std::shared_ptr<const checkpoint::Reader> reader,
                     std::vector<checkpoint::TypedPiece> pieces, Purpose purpose)
    : storage_(storage),
      reader_(std::move(reader)),
      pieces_(std::move(pieces)),
      purpose_(purpose),
      buffers_(purpose == Purpose::kLoad ? kPiecesOfLoad
                                         : std::min(2 * UsableCpus(), kMostPiecesOfCheck)) {
  std::ranges::generate(buffers_, [] { return std::make_shared<Buffer>(); });
}

absl::StatusOr<std::span<const std::byte>> ReadAhead::Next() {
  for (; started_ < pieces_.size() && reads_.size() < buffers_.size(); ++started_) {
    const auto read = [reader = reader_, piece = pieces_[started_], purpose = purpose_,
                       buffer = buffers_[started_ % buffers_.size()]]() -> Values {
      if (purpose == Purpose::kLoad) return reader->Read(piece, *buffer);
      ZEROD_RETURN_IF_ERROR(reader->Check(piece, *buffer));
      return std::span<const std::byte>();
    };
    ZEROD_ASSIGN_OR_RETURN(reads_.emplace_back(), storage_.Start(read));
  }
  Values values = storage_.Await(reads_.front());
  reads_.pop_front();
  return values;
}

}  // namespace zerod::client
