find_package(hwy CONFIG REQUIRED)

add_executable(kernels_test reference_test.cc simd_test.cc thread_pool_test.cc)
target_link_libraries(kernels_test
  PRIVATE zerod_kernels absl::synchronization hwy::hwy GTest::gtest_main)
gtest_discover_tests(kernels_test)
