cmake_minimum_required(VERSION 3.25)
project(row_parallel LANGUAGES CXX)

find_package(samebits REQUIRED)
add_executable(row_parallel row_parallel.cpp)
target_link_libraries(row_parallel PRIVATE samebits::samebits)
