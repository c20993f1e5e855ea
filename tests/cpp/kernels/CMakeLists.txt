find_package(hwy CONFIG REQUIRED)

add_executable(kernels_test encodings_test.cc reference_test.cc simd_test.cc thread_pool_test.cc)
target_link_libraries(kernels_test
  PRIVATE zerod_kernels absl::synchronization hwy::hwy GTest::gtest_main)
gtest_discover_tests(kernels_test)

add_executable(cuda_kernels_test cuda_runtime_test.cc cuda_test.cc)
target_compile_definitions(cuda_kernels_test PRIVATE ZEROD_HAS_CUDA=$<BOOL:${zerod_has_cuda}>)
# Enough for the comparisons to be quick, at a part of the time to build.
target_compile_options(cuda_kernels_test PRIVATE -Og)
target_link_libraries(cuda_kernels_test PRIVATE zerod_gpu GTest::gtest_main ${CMAKE_DL_LIBS})
gtest_discover_tests(cuda_kernels_test PROPERTIES TIMEOUT 120)

if(zerod_has_cuda)
  add_library(kernels_ptx OBJECT ${PROJECT_SOURCE_DIR}/kernels/cuda/kernels.cu)
  set_target_properties(kernels_ptx PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 90-virtual)
  target_compile_options(kernels_ptx PRIVATE $<TARGET_PROPERTY:zerod_cuda_kernels,COMPILE_OPTIONS>)

  add_executable(ptx_test ptx_test.cc)
  add_dependencies(ptx_test kernels_ptx)
  target_compile_definitions(ptx_test PRIVATE ZEROD_KERNELS_PTX="$<TARGET_OBJECTS:kernels_ptx>")
  target_compile_options(ptx_test PRIVATE -O0)
  target_link_libraries(ptx_test PRIVATE absl::strings GTest::gtest_main)
  gtest_discover_tests(ptx_test)

  # As in a virtual environment that has PyTorch.
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_executable(nccl_choice_test nccl_choice_test.cc)
  # The loader finds the other copy, as it would the system's.
  set_target_properties(nccl_choice_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${prefix}/bin BUILD_RPATH ${prefix}/elsewhere)
  function(add_nccl_stub name version directory)
    add_library(${name} SHARED nccl_stub.cc)
    target_compile_definitions(${name} PRIVATE ZEROD_STUB_VERSION=${version})
    set_target_properties(${name} PROPERTIES
      OUTPUT_NAME nccl SUFFIX .so.2 LIBRARY_OUTPUT_DIRECTORY ${prefix}/${directory})
    add_dependencies(nccl_choice_test ${name})
  endfunction()
  add_nccl_stub(pytorchs_nccl 29901 lib/python3.12/site-packages/nvidia/nccl/lib)
  add_nccl_stub(other_nccl 29902 elsewhere)
  target_compile_definitions(nccl_choice_test PRIVATE ZEROD_OTHER_NCCL="$<TARGET_FILE:other_nccl>")
  target_compile_options(nccl_choice_test PRIVATE -O0)
  target_link_libraries(nccl_choice_test PRIVATE zerod_gpu GTest::gtest_main ${CMAKE_DL_LIBS})
  gtest_discover_tests(nccl_choice_test)
endif()
