# Finds a compiler for AMD's GPUs by trying those that the machine has. The kernels need only clang and lld.

set(fst_hip_folder ${CMAKE_CURRENT_LIST_DIR})
set(fst_hip_usual_archs gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1200 gfx1201)

# Every HIP 6 and 7 reads version 5 of code objects. Newer compilers default to one that early HIP 6 can't.
# No fused multiply-add, so that the host and the GPUs round alike.
set(fst_hip_flags -x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -mcode-object-version=5
  -ffp-contract=off)

# The architectures of this machine's own GPUs. The kernel writes gfx90a as 90010, and a CPU as 0.
function(fst_local_hip_archs result)
  set(archs "")
  file(GLOB nodes /sys/class/kfd/kfd/topology/nodes/*/properties)
  foreach(node IN LISTS nodes)
    # In a container, the files of GPUs that belong to others refuse to be read.
    execute_process(COMMAND cat ${node} OUTPUT_VARIABLE properties ERROR_QUIET)
    if(properties MATCHES "gfx_target_version ([1-9][0-9]*)")
      math(EXPR major "${CMAKE_MATCH_1} / 10000")
      math(EXPR rest "256 + ${CMAKE_MATCH_1} / 100 % 100 * 16 + ${CMAKE_MATCH_1} % 100" OUTPUT_FORMAT HEXADECIMAL)
      string(REPLACE 0x1 gfx${major} arch ${rest})
      list(APPEND archs ${arch})
    endif()
  endforeach()
  set(${result} ${archs} PARENT_SCOPE)
endfunction()

# Every compiler that is worth a try, the likeliest first.
function(fst_hip_compilers result)
  set(wheels "")
  find_program(rocm_sdk rocm-sdk NO_CACHE)
  if(rocm_sdk)  # TheRock's wheels keep the compiler in site-packages
    cmake_path(GET rocm_sdk PARENT_PATH scripts)
    file(GLOB wheels ${scripts}/../lib/python*/site-packages/_rocm_sdk_core)
  endif()
  file(GLOB versioned /opt/rocm/core-* /opt/rocm-*)
  list(SORT versioned COMPARE NATURAL ORDER DESCENDING)
  set(paths "")
  foreach(root ${ROCM_PATH} $ENV{ROCM_PATH} ${wheels} /opt/rocm /opt/rocm/core ${versioned} /usr/lib/rocm /usr/lib64/rocm)
    list(APPEND paths ${root}/lib/llvm/bin/clang++ ${root}/llvm/bin/clang++ ${root}/bin/amdclang++)
  endforeach()

  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /bin OUTPUT_VARIABLE prefixes)
  foreach(folder ${prefixes} ${folders})
    file(GLOB numbered ${folder}/clang++-[0-9][0-9])
    list(REVERSE numbered)
    list(APPEND paths ${folder}/amdclang++ ${numbered} ${folder}/clang++)
  endforeach()

  set(compilers "")
  set(seen "")
  foreach(path IN LISTS paths)
    file(REAL_PATH ${path} real)
    if(EXISTS ${path} AND NOT real IN_LIST seen)
      list(APPEND compilers ${path})
      list(APPEND seen ${real})
    endif()
  endforeach()
  set(${result} ${compilers} PARENT_SCOPE)
endfunction()

# Runs a compiler, and gives the first thing that it objects to, or nothing.
function(fst_hip_objection result)
  cmake_path(SET root NORMALIZE ${fst_hip_folder}/../..)
  execute_process(COMMAND ${ARGN} -std=c++20 -I${root} -I${root}/lib -I${root}/lib/include
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    set(objection "")
  elseif(output MATCHES "error: ([^\n;]+)")
    set(objection ${CMAKE_MATCH_1})
  else()
    set(objection "it failed with ${status}")
  endif()
  set(${result} "${objection}" PARENT_SCOPE)
endfunction()

# Sets `command`, and `able` to those of `wanted` that the compiler can build. `objection` says why not the rest.
function(fst_try_hip_compiler compiler wanted)
  # clang's own headers, but not its wrappers of the standard ones, which expect HIP's.
  execute_process(COMMAND ${compiler} -print-resource-dir OUTPUT_VARIABLE resources
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(command ${compiler} ${fst_hip_flags} -nobuiltininc -isystem ${resources}/include)
  set(able "")
  set(objection "")
  foreach(arch IN LISTS wanted)
    fst_hip_objection(fault ${command} --offload-arch=${arch} -c ${fst_hip_folder}/probe.cu
      -o ${CMAKE_CURRENT_BINARY_DIR}/probe.hsaco)
    if(fault STREQUAL "")
      list(APPEND able ${arch})
    elseif(objection STREQUAL "")
      set(objection "${fault}")
    endif()
  endforeach()

  if(able)  # The real kernels also need the headers of C++20.
    list(GET able 0 arch)
    set(parse --offload-arch=${arch} -fsyntax-only ${fst_hip_folder}/../gpu/kernels.cu)
    fst_hip_objection(fault ${command} ${parse})
    if(NOT fault STREQUAL "" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      # clang takes the newest GCC's folder, which on Ubuntu often has no C++ headers.
      execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
      cmake_path(GET libgcc PARENT_PATH gcc_folder)
      list(APPEND command --gcc-install-dir=${gcc_folder})
      fst_hip_objection(fault ${command} ${parse})
    endif()
    if(NOT fault STREQUAL "")
      set(able "")
      set(objection "${fault}")
    endif()
  endif()
  return(PROPAGATE command able objection)
endfunction()

# Takes the compiler that can build the most of `wanted`. Sets `hip_command`, `hip_archs` to what it can build,
# and `hip_objection` to the reason if that is not all.
function(fst_find_hip_toolchain wanted)
  set(compilers ${FST_HIP_COMPILER})
  if(NOT compilers)
    fst_hip_compilers(compilers)
  endif()
  set(hip_command "")
  set(hip_archs "")
  set(hip_objection "no clang was found")
  set(most -1)
  foreach(compiler IN LISTS compilers)
    fst_try_hip_compiler(${compiler} "${wanted}")
    list(LENGTH able count)
    if(count GREATER most)
      set(most ${count})
      set(hip_command ${command})
      set(hip_archs ${able})
      set(missing ${wanted})
      list(REMOVE_ITEM missing ${able} "")
      list(JOIN missing ", " missing)
      set(hip_objection "${compiler} cannot build ${missing} (${objection})")
    endif()
    if(able STREQUAL wanted)
      set(hip_objection "")
      break()
    endif()
  endforeach()
  return(PROPAGATE hip_command hip_archs hip_objection)
endfunction()
