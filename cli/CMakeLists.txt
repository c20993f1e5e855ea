find_package(nlohmann_json CONFIG REQUIRED)

add_executable(zeroctl
  checkpoints.cc export.cc export_directory.cc export_plan.cc low_rank_update.cc main.cc
  rescue.cc status_json.cc status_table.cc)
target_link_libraries(zeroctl PRIVATE zerod_client_objects CLI11::CLI11 nlohmann_json::nlohmann_json)
