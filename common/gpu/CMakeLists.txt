add_library(zerod_gpu STATIC await.cc nccl_library.cc nccl_link.cc release.cc)
target_link_libraries(zerod_gpu
  PUBLIC zerod_kernels absl::status absl::statusor absl::strings absl::synchronization absl::time
  PRIVATE absl::str_format ${CMAKE_DL_LIBS})
if(zerod_has_cuda)
  target_sources(zerod_gpu PRIVATE cuda_runtime.cc)
  target_link_libraries(zerod_gpu PRIVATE zerod_cuda_kernels)
  # The target gives clang-tidy its flags.
  add_library(zerod_no_cuda OBJECT EXCLUDE_FROM_ALL no_cuda.cc)
else()
  target_sources(zerod_gpu PRIVATE no_cuda.cc)
endif()
