# With this folder on LD_LIBRARY_PATH, the commands take libfst from it and so find the simulated plug-in.
set(simulation ${PROJECT_BINARY_DIR}/simulation)

add_library(fst_simulated_gpu MODULE plugin.cpp)
target_include_directories(fst_simulated_gpu PRIVATE ..)
target_link_libraries(fst_simulated_gpu PRIVATE fst_backends)
target_link_options(fst_simulated_gpu PRIVATE LINKER:--exclude-libs,ALL)
add_dependencies(fst_simulated_gpu fst)
set_target_properties(fst_simulated_gpu PROPERTIES OUTPUT_NAME fst_cuda LIBRARY_OUTPUT_DIRECTORY ${simulation}/fst)
add_custom_command(TARGET fst_simulated_gpu POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink ../lib/$<TARGET_SONAME_FILE_NAME:fst> ${simulation}/$<TARGET_SONAME_FILE_NAME:fst>)

add_library(fst_simulated_cufile SHARED cufile.cpp)
target_include_directories(fst_simulated_cufile PRIVATE ..)
set_target_properties(fst_simulated_cufile PROPERTIES OUTPUT_NAME cufile SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${simulation})

add_library(fst_faults MODULE faults.cpp)
target_compile_options(fst_faults PRIVATE -U_FORTIFY_SOURCE)
target_link_libraries(fst_faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fst_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${simulation})
