find_package(Catch2 QUIET)
find_package(ZLIB QUIET)
if(NOT Catch2_FOUND OR NOT ZLIB_FOUND)
  message(STATUS "fst: not building the tests, which need Catch2 and zlib")
  return()
endif()

# Tests are never installed, so CMake can give them the build tree's paths as they are.
set(CMAKE_BUILD_WITH_INSTALL_RPATH OFF)

add_library(fst_catch OBJECT support/main.cpp)
target_include_directories(fst_catch PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(fst_catch PUBLIC FST_CATCH_MAJOR=${Catch2_VERSION_MAJOR})
target_link_libraries(fst_catch PUBLIC Catch2::Catch2 fst_sys ZLIB::ZLIB)
# The code under test is in libfst, and optimising Catch2's macros would triple the build time.
target_compile_options(fst_catch PUBLIC -O0)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(fst-unit-tests ${unit_sources})
target_link_libraries(fst-unit-tests PRIVATE fst_catch fst_selftest fst_whole)
add_test(NAME unit COMMAND fst-unit-tests "~[uring]")
add_test(NAME unit-uring COMMAND fst-unit-tests "[uring]")
set_tests_properties(unit-uring PROPERTIES SKIP_RETURN_CODE 77)

# One suite for every back end, which the product holds. Where the device is missing it exits 5. Sanitizers
# give their verdict when a process ends in the ordinary way, which the self-test's child processes don't.
foreach(device cpu cuda rocm)
  add_test(NAME conformance-${device} COMMAND fst-bench --self-test --parts conformance --in-process --device ${device})
  set_tests_properties(conformance-${device} PROPERTIES SKIP_RETURN_CODE 5)
endforeach()

add_subdirectory(simulation)
add_subdirectory(fuzz)
add_subdirectory(compatibility)
add_subdirectory(layers)
