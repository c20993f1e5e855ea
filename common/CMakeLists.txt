find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)

add_library(zerod_common STATIC
  access.cc address.cc box_math.cc footprint.cc hash.cc layout.cc messages.cc rules.cc
  state_schema.cc tensor_set.cc text.cc version.cc
  checkpoint/catalog.cc checkpoint/cleanup.cc checkpoint/hung_threads.cc checkpoint/lineage.cc
  checkpoint/manifest.cc checkpoint/names.cc checkpoint/part_writer.cc checkpoint/publish.cc
  checkpoint/reader.cc checkpoint/safetensors.cc checkpoint/save_plan.cc checkpoint/writer_mark.cc
  io/directory.cc io/io_queue.cc io/sequential_writer.cc
  lane/grpc_lane.cc lane/shm_lane.cc
  os/cgroups.cc os/host.cc os/mapping.cc os/numa.cc os/peer_user.cc os/unix_socket.cc
  rpc/call.cc rpc/dial.cc rpc/locate.cc rpc/mailbox.cc rpc/message.cc rpc/proof.cc
  rpc/unary.cc
  security/credentials.cc security/envelope.cc security/local_daemon.cc security/renewable.cc
  security/tokens.cc)
target_link_libraries(zerod_common PUBLIC
  zerod_proto PkgConfig::grpc Threads::Threads
  absl::flat_hash_map absl::status absl::statusor absl::str_format absl::strings
  absl::synchronization absl::time
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::xxhash)
target_compile_definitions(zerod_common PRIVATE ZEROD_VERSION="${PROJECT_VERSION}")
