add_library(zerod_common STATIC
  access.cc address.cc box_math.cc layout.cc messages.cc rules.cc tensor_set.cc text.cc
  lane/grpc_lane.cc lane/shm_lane.cc
  os/host.cc os/mapping.cc os/unix_socket.cc
  rpc/call.cc rpc/dial.cc rpc/mailbox.cc rpc/message.cc rpc/unary.cc)
target_link_libraries(zerod_common PUBLIC
  zerod_proto PkgConfig::grpc Threads::Threads
  absl::flat_hash_map absl::status absl::statusor absl::str_format absl::strings
  absl::synchronization absl::time)
