# Any build can compile the fuzzers' sources, which gives clang-tidy their flags.
find_package(nlohmann_json CONFIG REQUIRED)

# Always generated, and beside the protocol's headers, where clang-tidy looks for them.
set(inputs ${PROJECT_BINARY_DIR}/proto/tests/cpp/fuzz/inputs.pb)
add_custom_command(OUTPUT ${inputs}.h ${inputs}.cc DEPENDS inputs.proto
  COMMAND protobuf::protoc --cpp_out=${PROJECT_BINARY_DIR}/proto -I${PROJECT_SOURCE_DIR}/proto
    -I${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/inputs.proto)
add_custom_target(fuzz_inputs_header ALL DEPENDS ${inputs}.h)

add_library(fuzz_inputs STATIC EXCLUDE_FROM_ALL ${inputs}.cc)
add_dependencies(fuzz_inputs fuzz_inputs_header)
target_link_libraries(fuzz_inputs PUBLIC zerod_proto)
target_compile_options(fuzz_inputs PRIVATE -w)

add_library(fuzz_driver OBJECT EXCLUDE_FROM_ALL fuzzer.cc mutator.cc)
target_link_libraries(fuzz_driver PUBLIC fuzz_inputs zerod_server nlohmann_json::nlohmann_json)

set(has_libfuzzer OFF)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND ZEROD_SANITIZE MATCHES "address")
  set(has_libfuzzer ON)
  # Counters alone, without traced comparisons, cost the other tests of this build next to nothing.
  foreach(library zerod_common zerod_server)
    target_compile_options(${library} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table
      -fsanitize-coverage-allowlist=${CMAKE_CURRENT_SOURCE_DIR}/coverage.txt)
  endforeach()
  add_custom_target(fuzzers ALL)
endif()

# Its test makes so many runs, from a fixed seed.
function(add_fuzzer name runs)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_driver)
  set_target_properties(${name}_fuzzer PROPERTIES UNITY_BUILD ${ZEROD_UNITY})
  if(has_libfuzzer)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers ${name}_fuzzer)
    add_test(NAME fuzz.${name} COMMAND ${name}_fuzzer -seed=1 -runs=${runs} -verbosity=0)
    set_tests_properties(fuzz.${name} PROPERTIES TIMEOUT 300)
  endif()
endfunction()

add_fuzzer(cluster 1000 cluster_fuzzer.cc cluster_seeds.cc cluster_witness.cc)
add_fuzzer(frames 3000 frames_fuzzer.cc)
add_fuzzer(checkpoint 750 checkpoint_fuzzer.cc)
target_compile_definitions(checkpoint_fuzzer
  PRIVATE ZEROD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/python/fixtures")
