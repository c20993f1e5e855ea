add_library(gpu_doubles STATIC
  fake_machine.cc fake_memory.cc fake_nccl.cc fake_queues.cc fake_stream.cc)
target_link_libraries(gpu_doubles
  PUBLIC zerod_kernels absl::statusor absl::synchronization
  PRIVATE absl::str_format absl::strings)

add_executable(gpu_doubles_test doubles_nccl_test.cc doubles_test.cc)
target_link_libraries(gpu_doubles_test PRIVATE gpu_doubles GTest::gtest_main)
gtest_discover_tests(gpu_doubles_test DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)

# Optimizing them takes far longer than it saves.
target_compile_options(gpu_doubles PRIVATE -O0)
target_compile_options(gpu_doubles_test PRIVATE -O0)
