# Works out the .deb's dependencies from the staged commands and library. CPack's own search would also
# read the plug-ins, and so make every machine install a GPU runtime and MPI.

set(root ${CPACK_TEMPORARY_DIRECTORY})
file(GLOB binaries ${root}/usr/bin/* ${root}/usr/lib/libfst.so.*.*.*)
# dpkg-shlibdeps knows a source tree and a package's root by these two.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
file(MAKE_DIRECTORY ${root}/DEBIAN)
execute_process(COMMAND dpkg-shlibdeps -O ${binaries} WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY}
  OUTPUT_VARIABLE depends OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${root}/DEBIAN)
string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${depends}")
