#include "server/state/state_file.h"

#include <fcntl.h>

#include <array>
#include <vector>

#include "common/io/sequential_writer.h"
#include "common/protocol.h"
#include "common/status.h"

namespace zerod::server {
namespace {

struct Preamble {
  std::array<char, 12> magic = {'z', 'e', 'r', 'o', 'd', '-', 's', 't', 'a', 't', 'e', '\n'};
  uint32_t version = 1;
  uint64_t header_bytes = 0;
};
static_assert(sizeof(Preamble) == 24);

// Where writes go through the page cache, one sync at the end could take so long that it would be
// taken for a hang.
constexpr uint64_t kBytesBetweenSyncs = uint64_t{256} << 20;

template <typename T>
std::span<std::byte> BytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

absl::Status Fill(io::File file, const std::string& header, uint64_t value_bytes,
                  const std::function<absl::Status(AppendBytes)>& write_values) {
  ZEROD_ASSIGN_OR_RETURN(const auto writer, io::SequentialWriter::Create());
  const uint64_t size_bytes = sizeof(Preamble) + header.size() + value_bytes + sizeof(uint64_t);
  const io::File to_sync(Descriptor(fcntl(file.fd(), F_DUPFD_CLOEXEC, 0)), file.path());
  ZEROD_ASSIGN_OR_RETURN(const size_t number, writer->Add(std::move(file), size_bytes));
  Hasher hasher;
  uint64_t unsynced_bytes = 0;
  const auto append = [&](std::span<const std::byte> bytes) {
    hasher.Add(bytes.data(), bytes.size());
    if ((unsynced_bytes += bytes.size()) >= kBytesBetweenSyncs) {
      unsynced_bytes = 0;
      ZEROD_RETURN_IF_ERROR(to_sync.Sync());
    }
    return writer->Append(number, bytes);
  };
  Preamble preamble{.header_bytes = header.size()};
  ZEROD_RETURN_IF_ERROR(append(BytesOf(preamble)));
  ZEROD_RETURN_IF_ERROR(append(std::as_bytes(std::span(header))));
  if (write_values) ZEROD_RETURN_IF_ERROR(write_values(append));
  uint64_t checksum = hasher.Finish();
  ZEROD_RETURN_IF_ERROR(writer->Append(number, BytesOf(checksum)));
  return writer->Finish();
}

}  // namespace

absl::Status WriteStateFile(const io::Directory& directory, const std::string& name,
                            const google::protobuf::MessageLite& header, uint64_t value_bytes,
                            const std::function<absl::Status(AppendBytes)>& write_values) {
  const std::string unfinished = name + kUnfinishedSuffix;
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory.CreateFile(unfinished, 0600));
  absl::Status status =
      Fill(std::move(file), header.SerializeAsString(), value_bytes, write_values);
  if (status.ok()) status = directory.Rename(unfinished, name);
  if (status.ok()) return directory.Sync();
  directory.Remove(unfinished).IgnoreError();
  return status;
}

absl::Status ReadStateFile(const io::Directory& directory, const std::string& name,
                           google::protobuf::MessageLite& header) {
  ZEROD_ASSIGN_OR_RETURN(StateFileReader reader, StateFileReader::Open(directory, name, header));
  return reader.Finish();
}

absl::Status StateFileReader::Verify(const io::Directory& directory, const std::string& name,
                                     const std::function<absl::Status()>& check) {
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory.OpenFile(name));
  ZEROD_ASSIGN_OR_RETURN(const uint64_t size_bytes, file.SizeBytes());
  StateFileReader reader(std::move(file));
  ZEROD_RETURN_IF_ERROR(reader.ReadPreamble().status());
  std::vector<std::byte> buffer;
  while (reader.offset_bytes_ + sizeof(uint64_t) < size_bytes) {
    ZEROD_RETURN_IF_ERROR(check());
    buffer.resize(
        std::min<uint64_t>(kFrameBytes, size_bytes - sizeof(uint64_t) - reader.offset_bytes_));
    ZEROD_RETURN_IF_ERROR(reader.Read(buffer));
  }
  return reader.Finish();
}

absl::StatusOr<StateFileReader> StateFileReader::Open(const io::Directory& directory,
                                                      const std::string& name,
                                                      google::protobuf::MessageLite& header) {
  ZEROD_ASSIGN_OR_RETURN(io::File file, directory.OpenFile(name));
  StateFileReader reader(std::move(file));
  ZEROD_ASSIGN_OR_RETURN(const uint64_t header_bytes, reader.ReadPreamble());
  std::string bytes(header_bytes, '\0');
  ZEROD_RETURN_IF_ERROR(reader.Read(std::as_writable_bytes(std::span(bytes))));
  if (!header.ParseFromString(bytes)) return reader.Damaged();
  return reader;
}

absl::StatusOr<uint64_t> StateFileReader::ReadPreamble() {
  Preamble preamble;
  ZEROD_RETURN_IF_ERROR(Read(BytesOf(preamble)));
  if (preamble.magic != Preamble().magic) return Damaged();
  if (preamble.version != Preamble().version) {
    return Refused(file_.path(), " has format version ", preamble.version,
                   "; start the newer zerod that wrote it");
  }
  if (preamble.header_bytes > 4 * kMaxControlMessageBytes) return Damaged();
  return preamble.header_bytes;
}

absl::Status StateFileReader::Read(std::span<std::byte> out) {
  ZEROD_RETURN_IF_ERROR(file_.Read(offset_bytes_, out));
  offset_bytes_ += out.size();
  hasher_.Add(out.data(), out.size());
  return absl::OkStatus();
}

absl::Status StateFileReader::Finish() {
  uint64_t checksum = 0;
  ZEROD_RETURN_IF_ERROR(file_.Read(offset_bytes_, BytesOf(checksum)));
  return checksum == hasher_.Finish() ? absl::OkStatus() : Damaged();
}

absl::Status StateFileReader::Damaged() const {
  return Fail(absl::StatusCode::kDataLoss, file_.path(), " is damaged");
}

}  // namespace zerod::server
