cmake_minimum_required(VERSION 3.25)
project(list_tensors LANGUAGES CXX)

find_package(fst 0.1 REQUIRED)

add_executable(list_tensors list_tensors.cpp)
target_link_libraries(list_tensors PRIVATE fst::fst)
