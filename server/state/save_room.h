// Makes sure that the state directory could hold the shards of all named jobs at once.
//
// No space is reserved. A reservation would hold the disk for as long as a job lives, outlast a
// crash, and mean nothing on NFS 3 or on a file system that copies on write.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/state/state_directory.h"

namespace zerod::server {

// Thread-safe. It must outlive its claims.
class SaveRoom {
 public:
  // A claim is the space that one shard's file would take.
  class Claim {
   public:
    // With a null `room`, everything is granted.
    explicit Claim(SaveRoom* room) : room_(room) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    // Grows the claim to at least this size, or fails with an error that gives the figures.
    absl::Status Raise(const std::string& job_id, uint64_t size_bytes);
    // Sets the size for a shard that exists already, whether there is room or not.
    void Set(const std::string& job_id, uint64_t size_bytes);

   private:
    SaveRoom* const room_;
    // Both change only under the room's mutex.
    std::string job_id_;
    uint64_t size_bytes_ = 0;
  };

  // An error says why the daemon lacks a directory that it should have. Nothing is then granted.
  explicit SaveRoom(absl::StatusOr<const StateDirectory*> state) : state_(std::move(state)) {}

 private:
  const absl::StatusOr<const StateDirectory*> state_;
  absl::Mutex mutex_;
  std::set<const Claim*> claims_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace zerod::server
