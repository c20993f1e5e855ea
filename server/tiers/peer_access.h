// Direct access from one of a daemon's GPUs to the memory of another.
#pragma once

#include <deque>

#include "server/tiers/gpus.h"

namespace zerod::server {

// Enables peer access wherever CUDA offers it, and fills in each card's `peers`. On some hosts the
// PCIe bridges lose such traffic without any error, so a pair is used only if a test pattern
// crosses it in both directions. Between other pairs, CUDA copies by way of main memory.
void ConnectPeers(std::deque<Card>& cards);

}  // namespace zerod::server
