// The protocol's version and its bounds. docs/protocol.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace zerod {

inline constexpr uint32_t kProtocolVersion = 1;

// A frame stays in a core's cache between the side that fills it and the side that reads it.
inline constexpr size_t kFrameBytes = size_t{1} << 20;
inline constexpr size_t kFrameHeaderBytes = size_t{32} << 10;
inline constexpr size_t kPieceAlignmentBytes = 64;
// How many requests of one lane may be unanswered. Each has a buffer of kFrameBytes.
inline constexpr size_t kLaneBuffers = 4;
inline constexpr size_t kLaneBytes = kLaneBuffers * kFrameBytes;
// A trainer on an accelerator pays more for each frame, and may get buffers of up to this size.
inline constexpr size_t kPinnedBufferBytes = size_t{16} << 20;
// These are large, since each frame interrupts backward when a daemon shares the trainer's GPU.
inline constexpr size_t kIpcBufferBytes = size_t{128} << 20;
inline constexpr size_t kNcclBufferBytes = size_t{32} << 20;
inline constexpr size_t kMaxGpus = 64;  // of one daemon
// One lane carries pushes and writes, and one fetches, so that fetches never queue behind pushes.
inline constexpr size_t kLanesPerTrainer = 2;

inline constexpr double kHeartbeatPeriodS = 0.5;
inline constexpr double kMinLeaseS = 4 * kHeartbeatPeriodS;
inline constexpr double kDefaultLeaseS = 10;

inline constexpr size_t kMaxControlMessageBytes = size_t{64} << 20;
inline constexpr size_t kMaxClientStateBytes = size_t{1} << 20;
inline constexpr size_t kMaxUserStateBytes = size_t{8} << 20;
inline constexpr size_t kMaxChangedBuffersBytes = size_t{16} << 20;
inline constexpr size_t kMaxDescriptionBytes = size_t{8} << 20;
inline constexpr size_t kMaxRevisionBytes = size_t{32} << 20;
inline constexpr size_t kMaxNameBytes = 512;
inline constexpr size_t kMaxPathBytes = 3000;
inline constexpr int kMaxDimensions = 16;
// The most tensors in a stored job or a checkpoint.
inline constexpr int kMaxTensors = 1 << 20;
// These bound what a trainer may attach, counting each name of a tied tensor. Within them a JobSpec
// fits in a control message, and a checkpoint's headers and manifest can be read again.
inline constexpr size_t kMaxTensorNames = size_t{1} << 18;
inline constexpr size_t kMaxTensorNamesBytes = size_t{16} << 20;
inline constexpr uint32_t kMaxGroups = 1 << 16;
inline constexpr int64_t kMaxChunks = int64_t{1} << 24;
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 42;
inline constexpr uint32_t kMaxTrainers = 1 << 14;
inline constexpr size_t kMaxDaemons = 4096;
inline constexpr uint32_t kMaxReplicas = 8;
inline constexpr size_t kMaxTokens = 4096;
inline constexpr size_t kDefaultMaxJobs = 1024;
inline constexpr size_t kDefaultMaxConnections = 1 << 15;  // of one daemon, for gRPC
inline constexpr uint32_t kMaxMicroBatches = 1 << 20;      // of one step
// The highest step number, and the highest count of a tensor's updates.
inline constexpr uint64_t kMaxCount = uint64_t{1} << 62;
// The most snapshots and saves that one job may have at a time.
inline constexpr size_t kMaxSnapshots = 64;
inline constexpr size_t kMaxSaves = 8;
// A coordinator's snapshots have lower ids than those that are pinned without one.
inline constexpr uint64_t kFirstRescueSnapshot = uint64_t{1} << 63;

// Within these, the square of a weighted gradient neither overflows nor vanishes in float32.
inline constexpr double kMinWeight = 1e-9;
inline constexpr double kMaxWeight = 1e12;

constexpr size_t AlignUp(size_t bytes, size_t alignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

}  // namespace zerod
