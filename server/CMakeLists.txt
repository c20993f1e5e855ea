find_package(spdlog CONFIG REQUIRED)
pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing>=2.1)
find_package(nlohmann_json CONFIG REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)

add_library(zerod_server STATIC
  coordinator/placement/copies.cc coordinator/placement/gpu_limits.cc
  coordinator/placement/gpu_assignment.cc coordinator/placement/plan_builder.cc
  coordinator/placement/planner.cc coordinator/placement/stripes.cc

  coordinator/cluster.cc coordinator/daemon_set.cc coordinator/held_outboxes.cc
  coordinator/job_table.cc coordinator/record_recovery.cc coordinator/service.cc
  coordinator/takeover.cc
  coordinator/job/admissions.cc coordinator/job/agreement.cc coordinator/job/amendment.cc
  coordinator/job/attempt.cc coordinator/job/cohort.cc
  coordinator/job/job.cc coordinator/job/journal.cc coordinator/job/ledger.cc
  coordinator/job/membership.cc coordinator/job/mover.cc coordinator/job/readers.cc
  coordinator/job/save.cc coordinator/job/save_history.cc
  coordinator/job/reconfiguration.cc
  coordinator/job/record.cc coordinator/job/recovery.cc coordinator/job/removals.cc
  coordinator/job/scrubber.cc coordinator/job/shard_set.cc coordinator/job/step_clock.cc
  coordinator/job/verdict.cc coordinator/job/waits.cc coordinator/job/write_round.cc
  metadata/records.cc
  shard/command_handler.cc shard/kept_record.cc shard/shard_pins.cc
  shard/chunk.cc shard/coordinator_link.cc shard/gate.cc shard/saver.cc shard/shard.cc
  shard/executor.cc shard/frame.cc shard/shard_registry.cc shard/snapshots.cc shard/store.cc
  shard/passes.cc shard/block_slice.cc shard/shard_file.cc shard/speculation.cc shard/versions.cc
  shard/daemon_lane.cc shard/host_relay.cc shard/replicator.cc shard/command_queue.cc
  metadata/election.cc metadata/etcd_client.cc metadata/etcd_metadata.cc
  metadata/local_metadata.cc metadata/record_writer.cc
  state/default_directory.cc state/save_room.cc state/state_directory.cc state/state_file.cc
  tiers/cpu_tier.cc tiers/disks.cc tiers/memory_budget.cc tiers/nvme_tier.cc tiers/spare_memory.cc
  tiers/gpu_queue.cc tiers/gpu_tier.cc tiers/gpus.cc tiers/peer_access.cc tiers/uring_queue.cc
  transport/device_buffers.cc transport/lane_server.cc transport/rpc_server.cc
  transport/access_control.cc transport/listener.cc
  transport/grpc_server.cc transport/server_tls.cc
  transport/token_admission.cc
  monitoring/http_server.cc monitoring/metrics.cc monitoring/service_manager.cc
  cpus.cc daemon.cc log.cc secrets.cc)
target_link_libraries(zerod_server
  PUBLIC zerod_common zerod_gpu zerod_kernels
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::prometheus PkgConfig::uring spdlog::spdlog
    ${GRPC_REFLECTION})

add_executable(zerod main.cc flags.cc)
target_link_libraries(zerod PRIVATE zerod_server CLI11::CLI11)
