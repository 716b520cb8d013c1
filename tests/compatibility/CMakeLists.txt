# It sees only the public headers and links only libfst, as a user's program does.
add_executable(fst-client-0.1 client_0_1.cpp)
target_link_libraries(fst-client-0.1 PRIVATE fst::fst)
target_compile_options(fst-client-0.1 PRIVATE -O0)
set_target_properties(fst-client-0.1 PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME client-0.1 COMMAND fst-client-0.1)
