# Options, compiler flags and dependencies for the whole build.

option(FST_TESTS "Build the tests, if Catch2 is installed" ON)
option(FST_WERROR "Treat compiler warnings as errors" OFF)
set(FST_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Only the conversion loops gain from -O3, and they ask for it themselves.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FST_WERROR})

# The build tree has the install tree's shape, so plug-ins are found the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(FST_PLUGIN_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fst)
# So they share their search paths too. CMake would pad a path that it must rewrite with empty entries, which
# make the loader search the working directory. As RUNPATH, they yield to LD_LIBRARY_PATH.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
add_link_options(LINKER:--enable-new-dtags)

# GCC 12 warns wrongly of overlap in std::string's concatenation.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
                    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")
if(FST_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${FST_SANITIZE};-fno-sanitize-recover=all>")
  add_compile_definitions(FST_SANITIZED _GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${FST_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(simdjson REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)
pkg_check_modules(RapidJSON REQUIRED IMPORTED_TARGET RapidJSON)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(libisal REQUIRED IMPORTED_TARGET libisal)
# Only URLs need these two, so neither should slow the start: libcurl is loaded on demand, and pugixml is
# linked statically where the system has an archive.
pkg_check_modules(libcurl REQUIRED libcurl>=7.87)
pkg_check_modules(pugixml REQUIRED pugixml)
find_library(FST_PUGIXML_LIBRARY NAMES libpugixml.a pugixml HINTS ${pugixml_LIBRARY_DIRS} REQUIRED)
