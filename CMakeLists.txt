cmake_minimum_required(VERSION 3.25)
project(fst VERSION 0.2.0 DESCRIPTION "Fast, verified loading of safetensors checkpoints" LANGUAGES CXX)

include(lib/cmake/Settings.cmake)

add_subdirectory(lib)
add_subdirectory(backends)
add_subdirectory(apps)

include(lib/cmake/Install.cmake)

if(FST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
