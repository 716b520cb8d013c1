option(FST_PYTHON "Build the Python module, into python/ of the build tree" OFF)
if(NOT FST_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder} NO_DEFAULT_PATH)

# DLPack's authors publish its header on PyPI only inside apache-tvm-ffi. Debian 12's is too old.
execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('apache-tvm-ffi').locate_file('tvm_ffi'))"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(dlpack_folder dlpack/dlpack.h HINTS ${tvm_ffi_folder}/include NO_CACHE)
if(NOT dlpack_folder)
  message(FATAL_ERROR "The Python module needs DLPack's header: ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
endif()

set(package ${PROJECT_BINARY_DIR}/python/fstload)
nanobind_add_module(fst_python NB_SUPPRESS_WARNINGS
  python/batch.cpp python/destination.cpp python/dlpack.cpp python/gil.cpp python/module.cpp python/transfer.cpp)
target_include_directories(fst_python SYSTEM PRIVATE ${dlpack_folder})
target_link_libraries(fst_python PRIVATE fst fst_sys)
set_target_properties(fst_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/lib/fst")
# RPATH, unlike RUNPATH, lets the interpreter's own be searched too. Under conda, that finds the libstdc++
# which PyTorch needs, where the system's older one would otherwise load first.
foreach(target fst fst_python)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()
# nanobind's own sources are not ours to unite or to warn about.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF COMPILE_WARNING_AS_ERROR OFF)
target_compile_options(nanobind-static PRIVATE -w)

# Links give the build tree's package the shape that it has in a wheel.
file(GLOB package_files CONFIGURE_DEPENDS python/fstload/*.py* python/fstload/py.typed
  python/fstload/_engine python/fstload/_recording python/fstload/sglang python/fstload/vllm)
file(MAKE_DIRECTORY ${package})
foreach(path IN LISTS package_files CMAKE_RUNTIME_OUTPUT_DIRECTORY CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  cmake_path(GET path FILENAME name)
  file(CREATE_LINK ${path} ${package}/${name} SYMBOLIC)
endforeach()

install(TARGETS fst_python LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
file(GLOB nanobind_licence ${nanobind_folder}/../../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${nanobind_licence} DESTINATION share/doc/fst/licenses RENAME nanobind
  COMPONENT python EXCLUDE_FROM_ALL)
