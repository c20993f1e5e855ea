// Writes the tensors that a member has edited into a save, beside the parts that hold the job's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/reading.h"
#include "client/storage.h"
#include "common/checkpoint/publish.h"
#include "zerod/checkpoint.h"

namespace zerod::client {

// One thread at a time may use it. It holds one piece in memory.
class EditsWriter {
 public:
  // Checks the tensors, and touches no file.
  static absl::StatusOr<std::unique_ptr<EditsWriter>> Create(const JobMap& job,
                                                             std::span<const SavedTensor> tensors);

  // The indexes of the edited tensors, in the order in which Put takes them.
  const std::vector<uint32_t>& edited() const { return edited_; }
  bool has_other_tensors() const { return has_other_tensors_; }
  bool is_done() const { return written_ == edited_.size(); }
  // They have their checksums once it is done.
  std::span<const checkpoint::OwnTensor> tensors() const { return tensors_; }

  // Call this before Put. `member_id` sets the file apart from those of other members.
  void SetDestination(const v1::Destination& destination, uint64_t member_id);
  // Writes the next edited tensor. After the last one, the file is durable.
  absl::Status Put(std::span<const std::byte> values, Storage& storage);

  // These two use the storage directly, and so may hang.
  void ReleaseMark();
  // Removes the file, which must not have been published.
  void Remove();

 private:
  // What the storage's threads use. One that hangs keeps it alive.
  struct Files {
    std::optional<io::Directory> folder;
    checkpoint::WriterMark mark;
    std::optional<io::File> values;
  };

  EditsWriter() = default;
  absl::Status Begin(Storage& storage);
  absl::Status Use(Storage& storage, std::function<absl::Status(Files&)> work);

  std::vector<checkpoint::OwnTensor> tensors_;
  std::vector<uint32_t> edited_;
  bool has_other_tensors_ = false;
  v1::Destination destination_;
  uint32_t part_ = 0;
  std::string file_name_;
  std::shared_ptr<Files> files_;  // It is null once a call was given up, which may still use it.
  size_t written_ = 0;
};

}  // namespace zerod::client
