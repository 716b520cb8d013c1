set(bench_folder ${PROJECT_SOURCE_DIR}/lib/bench)

add_executable(fst-bench fst-bench/main.cpp)
target_link_libraries(fst-bench PRIVATE fst_selftest fst_command)

set(FST_MPI AUTO CACHE STRING "Build fst-bench's MPI plug-in: AUTO, ON or OFF")
set(MPI_CXX_SKIP_MPICXX ON)
if(FST_MPI STREQUAL "AUTO")
  find_package(MPI 3 QUIET COMPONENTS CXX)
elseif(FST_MPI)
  find_package(MPI 3 REQUIRED COMPONENTS CXX)
endif()
if(FST_MPI AND MPI_CXX_FOUND)
  add_library(fst_mpi MODULE ${bench_folder}/mpi/plugin.cpp)
  target_include_directories(fst_mpi PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(fst_mpi PRIVATE MPI::MPI_CXX)
  # Only MPI's C library is needed, and its C++ one may be missing where the plug-in runs.
  target_link_options(fst_mpi PRIVATE LINKER:--as-needed)
  set_target_properties(fst_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${FST_PLUGIN_DIRECTORY}
    CXX_VISIBILITY_PRESET hidden)
  add_dependencies(fst-bench fst_mpi)
else()
  message(STATUS "fst: not building the MPI plug-in, so fst-bench runs in one process only")
endif()
