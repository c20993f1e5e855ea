# The Python module, zeroctl and the tests link these objects themselves.
add_library(zerod_client_objects OBJECT
  background.cc cast.cc channel.cc control_stream.cc convert.cc cuda_device.cc data_path.cc
  device_buffers.cc edits_writer.cc fingerprints.cc job_writer.cc loader.cc membership.cc
  chunk_view.cc read_ahead.cc reading.cc route.cc save.cc session.cc snapshot.cc step.cc storage.cc
  trainer.cc transfers.cc writer.cc)
target_include_directories(zerod_client_objects PUBLIC include)
target_link_libraries(zerod_client_objects PUBLIC zerod_common zerod_gpu zerod_kernels)

add_library(zerod_client SHARED)
add_library(zerod::client ALIAS zerod_client)
set_target_properties(zerod_client PROPERTIES
  EXPORT_NAME client
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(zerod_client PUBLIC cxx_std_20)
target_include_directories(zerod_client INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(zerod_client PUBLIC absl::status absl::statusor PRIVATE zerod_client_objects)
target_link_options(zerod_client PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(zerod-config-version.cmake COMPATIBILITY SameMinorVersion)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/zerod)
install(TARGETS zerod_client EXPORT zerod-targets)
install(DIRECTORY include/ ${PROJECT_SOURCE_DIR}/common/include/ TYPE INCLUDE)
install(EXPORT zerod-targets NAMESPACE zerod:: DESTINATION ${package_dir})
install(FILES zerod-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/zerod-config-version.cmake
  DESTINATION ${package_dir})
