find_package(hwy CONFIG REQUIRED)

add_executable(kernels_test reference_test.cc simd_test.cc thread_pool_test.cc)
target_link_libraries(kernels_test
  PRIVATE zerod_kernels absl::synchronization hwy::hwy GTest::gtest_main)
gtest_discover_tests(kernels_test)

add_executable(cuda_kernels_test cuda_runtime_test.cc cuda_test.cc)
target_compile_definitions(cuda_kernels_test PRIVATE ZEROD_HAS_CUDA=$<BOOL:${zerod_has_cuda}>)
# Enough for the comparisons to be quick, at a part of the time to build.
target_compile_options(cuda_kernels_test PRIVATE -Og)
target_link_libraries(cuda_kernels_test PRIVATE zerod_gpu GTest::gtest_main ${CMAKE_DL_LIBS})
gtest_discover_tests(cuda_kernels_test PROPERTIES TIMEOUT 120)
