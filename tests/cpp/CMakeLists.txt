add_subdirectory(gpu)
add_subdirectory(kernels)

# One binary, since each translation unit and each link pays for gRPC and protobuf.
add_executable(zerod_test
  client/data_path_test.cc client/step_test.cc client/storage_test.cc
  common/layout_test.cc common/parsing_test.cc
  end_to_end/checkpoints_test.cc end_to_end/faults_test.cc end_to_end/gpu_tier_test.cc
  end_to_end/gpu_failure_test.cc end_to_end/gpu_limits_test.cc end_to_end/gpu_links_test.cc
  end_to_end/gpu_moves_test.cc end_to_end/group_rules_test.cc common/rules_test.cc
  end_to_end/locate_test.cc end_to_end/nccl_test.cc end_to_end/security_test.cc
  end_to_end/training_test.cc server/memory_budget_test.cc
  server/attempt_test.cc server/membership_test.cc server/nvme_tier_test.cc server/cohort_test.cc
  server/cluster_test.cc server/gpu_rebalance_test.cc server/lease_test.cc
  server/placement_test.cc server/readers_test.cc server/shard_test.cc server/simulation_test.cc
  server/copies_test.cc server/metadata_test.cc server/teams_test.cc
  server/departures_test.cc simulator/simulator_test.cc server/listener_test.cc
  server/job_parts_test.cc server/executor_test.cc server/takeover_test.cc
  common/part_writer_test.cc server/gradient_use_test.cc end_to_end/sums_test.cc
  server/job_step_parts_test.cc server/job_trainer_parts_test.cc server/job_shard_parts_test.cc)
# Optimizing the tests' own code takes far longer than it saves.
target_compile_options(zerod_test PRIVATE -O0)
target_compile_definitions(zerod_test
  PRIVATE ZEROD_TEST_ETCD="${PROJECT_SOURCE_DIR}/build/deploy-tools/bin/etcd")
target_link_libraries(zerod_test
  PRIVATE gpu_doubles zerod_client_objects zerod_server GTest::gtest_main)
gtest_discover_tests(zerod_test DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)

# The Python tests build this themselves. The target gives clang-tidy its flags.
add_library(disk_faults MODULE EXCLUDE_FROM_ALL ../python/helpers/disk_faults.cc)
