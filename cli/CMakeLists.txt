find_package(nlohmann_json CONFIG REQUIRED)

add_executable(zeroctl main.cc status_json.cc status_table.cc)
target_link_libraries(zeroctl PRIVATE zerod_common CLI11::CLI11 nlohmann_json::nlohmann_json)
