cmake_minimum_required(VERSION 3.22)
project(tilewright_example LANGUAGES CXX)

find_package(tilewright REQUIRED)
add_executable(running_mean running_mean.cpp)
target_link_libraries(running_mean PRIVATE tilewright::tilewright)
