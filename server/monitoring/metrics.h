// A daemon's metrics, in Prometheus's text format. docs/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "absl/time/time.h"
#include "server/tiers/disks.h"
#include "server/transport/access_control.h"
#include "server/transport/lane_server.h"
#include "zerod/v1/admin.pb.h"

namespace zerod::server {

struct Readings {
  v1::DaemonStatus daemon;
  bool is_ready = false;
  std::span<const LaneServer::Traffic> traffic;
  const Disks::Meters& disks;
  const AccessControl& access;
  std::map<std::string, absl::Time> certificate_expiries;  // by the flag that names the file
  const v1::ClusterStatus* cluster = nullptr;              // null unless it is the coordinator
  uint64_t speculated_bytes = 0;
};

std::string RenderMetrics(const Readings& readings);

}  // namespace zerod::server
