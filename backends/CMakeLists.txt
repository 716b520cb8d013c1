set(FST_CUDA AUTO CACHE STRING "Build the CUDA plug-in: AUTO, ON or OFF")
set(FST_HIP AUTO CACHE STRING "Build the HIP plug-in: AUTO, ON or OFF")
set(FST_CUDA_ARCH all-major CACHE STRING "nvcc's -arch, such as native or sm_90")
set(FST_HIP_ARCHS "" CACHE STRING "AMD architectures; by default the usual ones and this machine's, as far as the compiler can")
set(FST_HIP_COMPILER "" CACHE STRING "The clang++ for AMD's GPUs; by default the one that can build the most")

# A plug-in sees the headers of the back ends' layer, and links none of the library.
set(plugin_headers $<TARGET_PROPERTY:fst_backends,INTERFACE_INCLUDE_DIRECTORIES>)

# Builds gpu/ and a vendor's own files as libfst_NAME.so.
function(fst_gpu_plugin name)
  add_library(fst_${name} MODULE gpu/gpu_backend.cpp gpu/launch.cpp ${ARGN})
  target_include_directories(fst_${name} PRIVATE ${plugin_headers})
  target_link_libraries(fst_${name} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(fst_${name} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(fst_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${FST_PLUGIN_DIRECTORY} CXX_VISIBILITY_PRESET hidden)
endfunction()

# Compiles the kernels with the command that follows. Both vendors go through it, since CMake's HIP language
# needs a whole ROCm tree.
function(fst_compile_kernels output architecture)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/gpu/kernels.cu)
  # Named here because clang 22 and later write no dependency file for device code. A test checks the list.
  set(headers cuda/intrinsics.cuh hip/intrinsics.cuh gpu/batch.hpp gpu/checksum.cuh gpu/ops.cuh gpu/tiles.cuh
    gpu/unpack.cuh ../lib/include/fst/dtype.hpp ../lib/ops/crc_math.hpp ../lib/ops/frame.hpp
    ../lib/ops/frame_layout.hpp ../lib/ops/numerics.hpp ../lib/ops/op.hpp ../lib/ops/portable.hpp)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} ${headers}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${ARGN} -std=c++20 -O3 "-I$<JOIN:${plugin_headers},;-I>"
            -c ${source} -o ${output}
    COMMENT "Building the kernels for ${architecture}" COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

function(fst_skip_plugin vendor reason)
  if(FST_${vendor} AND NOT FST_${vendor} STREQUAL "AUTO")
    message(FATAL_ERROR "fst: FST_${vendor} is on, but ${reason}")
  endif()
  message(STATUS "fst: not building the ${vendor} plug-in: ${reason}")
endfunction()

if(FST_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT FST_CUDA)
  fst_skip_plugin(CUDA "FST_CUDA is off")
elseif(NOT CUDAToolkit_FOUND)
  fst_skip_plugin(CUDA "no CUDA 12 or later was found; put nvcc on PATH or set CUDAToolkit_ROOT")
else()
  message(STATUS "fst: building the CUDA plug-in with CUDA ${CUDAToolkit_VERSION} for ${FST_CUDA_ARCH}")
  set(flags -arch=${FST_CUDA_ARCH} --fmad=false --expt-relaxed-constexpr -Xcompiler=-fPIC,-fvisibility=hidden)
  if(FST_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  set(kernels ${CMAKE_CURRENT_BINARY_DIR}/cuda_kernels.o)
  fst_compile_kernels(${kernels} ${FST_CUDA_ARCH} ${CUDAToolkit_NVCC_EXECUTABLE} ${flags})
  fst_gpu_plugin(cuda cuda/runtime.cpp ${kernels})
  target_compile_definitions(fst_cuda PRIVATE FST_CUDA_ARCH="${FST_CUDA_ARCH}")
  target_link_libraries(fst_cuda PRIVATE CUDA::cudart_static)
endif()

if(FST_HIP)
  include(${CMAKE_CURRENT_LIST_DIR}/hip/Plugin.cmake)
else()
  fst_skip_plugin(HIP "FST_HIP is off")
endif()
