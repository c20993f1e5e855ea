# Builds against an installed zerod: cmake -S examples/cpp -B out -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(zerod_example LANGUAGES CXX)

if(NOT TARGET zerod::client)
  find_package(zerod CONFIG REQUIRED)
endif()
add_executable(linear_regression linear_regression.cc)
target_link_libraries(linear_regression PRIVATE zerod::client)
