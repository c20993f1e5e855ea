// A file of the state directory: a header, values of any length, and a checksum of it all. It has
// its name only once it is whole and synced.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/hash.h"
#include "common/io/directory.h"
#include "google/protobuf/message_lite.h"

namespace zerod::server {

inline constexpr char kUnfinishedSuffix[] = ".part";

using AppendBytes = absl::FunctionRef<absl::Status(std::span<const std::byte>)>;

// `write_values` must append exactly `value_bytes`. On an error, an older file of that name stays.
absl::Status WriteStateFile(const io::Directory& directory, const std::string& name,
                            const google::protobuf::MessageLite& header, uint64_t value_bytes = 0,
                            const std::function<absl::Status(AppendBytes)>& write_values = nullptr);

// Reads a file that has only a header.
absl::Status ReadStateFile(const io::Directory& directory, const std::string& name,
                           google::protobuf::MessageLite& header);

class StateFileReader {
 public:
  static absl::StatusOr<StateFileReader> Open(const io::Directory& directory,
                                              const std::string& name,
                                              google::protobuf::MessageLite& header);
  // Reads the whole file without trusting its header, and fails with DATA_LOSS if it is damaged.
  static absl::Status Verify(const io::Directory& directory, const std::string& name,
                             const std::function<absl::Status()>& check);

  absl::Status Read(std::span<std::byte> out);
  // Verifies the checksum. Until that has succeeded, nothing that was read can be trusted.
  absl::Status Finish();

 private:
  explicit StateFileReader(io::File file) : file_(std::move(file)) {}
  // Returns the header's size.
  absl::StatusOr<uint64_t> ReadPreamble();
  absl::Status Damaged() const;

  io::File file_;
  uint64_t offset_bytes_ = 0;
  Hasher hasher_;
};

}  // namespace zerod::server
