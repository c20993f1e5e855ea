find_package(hwy CONFIG REQUIRED)

add_executable(optimizer_step_bench optimizer_step.cc optimizer_step_bandwidth.cc)
target_link_libraries(optimizer_step_bench
  PRIVATE zerod_kernels absl::flags absl::flags_parse absl::str_format absl::strings hwy::hwy)

add_executable(gpu_kernels_bench gpu_kernels.cc)
target_link_libraries(gpu_kernels_bench PRIVATE zerod_gpu absl::str_format)

add_executable(load_generator load_generator.cc)
target_link_libraries(load_generator PRIVATE zerod_client_objects absl::flags absl::flags_parse)

add_executable(transport_bench transport.cc)
target_link_libraries(transport_bench PRIVATE zerod_server)

add_executable(metadata_size_bench metadata_size.cc)
target_link_libraries(metadata_size_bench
  PRIVATE zerod_client_objects zerod_server absl::flags absl::flags_parse)
