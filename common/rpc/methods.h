// The names of the protocol's calls.
#pragma once

namespace zerod::rpc {

inline constexpr char kLocate[] = "zerod.v1.Admin/Locate";
inline constexpr char kGetStatus[] = "zerod.v1.Admin/GetStatus";
inline constexpr char kDeleteJob[] = "zerod.v1.Admin/DeleteJob";
inline constexpr char kDrain[] = "zerod.v1.Admin/Drain";
inline constexpr char kTrain[] = "zerod.v1.Coordinator/Train";
inline constexpr char kJoin[] = "zerod.v1.Coordinator/Join";
inline constexpr char kRead[] = "zerod.v1.Reader/Read";
inline constexpr char kPinShard[] = "zerod.v1.Rescue/PinShard";
inline constexpr char kTransfer[] = "zerod.v1.Shard/Transfer";

}  // namespace zerod::rpc
