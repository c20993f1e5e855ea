find_package(hwy CONFIG REQUIRED)

add_library(zerod_kernels STATIC
  cpu/simd.cc
  cpu/thread_pool.cc
  reference.cc
  rows.cc
  rules.cc)
# Fusing a multiply with an add would make the bits depend on the CPU.
target_compile_options(zerod_kernels PRIVATE -ffp-contract=off -fno-math-errno)
target_link_libraries(zerod_kernels
  PUBLIC absl::function_ref absl::synchronization
  PRIVATE hwy::hwy Threads::Threads)
if(ZEROD_SANITIZE)
  # Only the kernels are too slow without it, and the rest builds in half the time.
  target_compile_options(zerod_kernels PRIVATE -O1)
endif()

if(zerod_has_cuda)
  add_subdirectory(cuda)
endif()
