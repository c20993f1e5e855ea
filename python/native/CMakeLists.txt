find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  credentials.cc device.cc errors.cc module.cc readers.cc sizes.cc storage.cc values.cc views.cc)
target_link_libraries(_native PRIVATE zerod_client_objects)
# PyTorch and grpcio carry copies of protobuf and Abseil, which must not meet our symbols.
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS _native DESTINATION zerod COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS zerod zeroctl DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python EXCLUDE_FROM_ALL)
