# With this folder on LD_LIBRARY_PATH, the commands take libfst from it and so find the simulated plug-in.
set(simulation ${PROJECT_BINARY_DIR}/simulation)

function(fst_simulated_plugin target source name folder)
  add_library(${target} MODULE ${source})
  target_include_directories(${target} PRIVATE ..)
  target_link_libraries(${target} PRIVATE fst_backends)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  add_dependencies(${target} fst)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder}/fst)
  file(RELATIVE_PATH lib ${folder} ${PROJECT_BINARY_DIR}/lib)
  add_custom_command(TARGET ${target} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink ${lib}/$<TARGET_SONAME_FILE_NAME:fst> ${folder}/$<TARGET_SONAME_FILE_NAME:fst>)
endfunction()

fst_simulated_plugin(fst_simulated_gpu plugin.cpp fst_cuda ${simulation})
fst_simulated_plugin(fst_simulated_rocm rocm_plugin.cpp fst_hip ${simulation}/rocm)

# A stand-in for a vendor's library. Given the folders of the vendor's header and of those that it includes, it is
# built against that header, together with a file that compiles only if our own declarations agree with it.
function(fst_simulated_gds target name folder header_folder)
  add_library(${target} SHARED ${name}.cpp)
  target_include_directories(${target} PRIVATE .. ${PROJECT_SOURCE_DIR}/lib)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${folder})
  if(header_folder)
    target_sources(${target} PRIVATE check_${name}.cpp)
    target_include_directories(${target} SYSTEM PRIVATE ${header_folder} ${ARGN})
    target_compile_definitions(${target} PRIVATE FST_HAS_VENDOR_HEADER __HIP_PLATFORM_AMD__)
  endif()
endfunction()

if(FST_CUDA)
  find_package(CUDAToolkit QUIET)
endif()
find_path(FST_CUFILE_INCLUDE_DIR cufile.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH
  DOC "The folder of cufile.h, to check our declarations against")
find_path(FST_HIPFILE_INCLUDE_DIR hipfile.h PATHS $ENV{ROCM_PATH}/include /opt/rocm/include NO_DEFAULT_PATH
  DOC "The folder of hipfile.h, to check our declarations against")
foreach(name cufile hipfile)
  string(TOUPPER FST_${name}_INCLUDE_DIR variable)
  if(${variable})
    message(STATUS "fst: checking our declarations against ${${variable}}/${name}.h")
  else()
    message(STATUS "fst: not checking our declarations against ${name}.h; set ${variable} to its folder")
  endif()
endforeach()

fst_simulated_gds(fst_simulated_cufile cufile ${simulation} "${FST_CUFILE_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})

# Two versions of ROCm, each with a hipFile that links its own runtime. The simulated plug-in uses the newer.
foreach(major 6 7)
  set(folder ${simulation}/rocm/${major}/lib)
  add_library(fst_simulated_hip_${major} SHARED hipfile_runtime.cpp)
  target_compile_definitions(fst_simulated_hip_${major} PRIVATE FST_HIP_MAJOR=${major})
  set_target_properties(fst_simulated_hip_${major} PROPERTIES
    OUTPUT_NAME amdhip64 SOVERSION ${major} LIBRARY_OUTPUT_DIRECTORY ${folder})
  fst_simulated_gds(fst_simulated_hipfile_${major} hipfile ${folder} "${FST_HIPFILE_INCLUDE_DIR}")
  target_link_libraries(fst_simulated_hipfile_${major} PRIVATE -Wl,--no-as-needed fst_simulated_hip_${major})
endforeach()
target_link_libraries(fst_simulated_rocm PRIVATE -Wl,--no-as-needed fst_simulated_hip_7)

add_library(fst_faults MODULE faults.cpp)
target_compile_options(fst_faults PRIVATE -U_FORTIFY_SOURCE)
target_link_libraries(fst_faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fst_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${simulation})
