# Runs at install time: copies third-party shared libraries and their licences into the tree.

# Installs the licence of the Debian package that holds `path`.
function(fst_install_licence path)
  cmake_path(GET path FILENAME name)
  execute_process(COMMAND dpkg-query --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:,]+" package "${owner}")
  if(package AND EXISTS /usr/share/doc/${package}/copyright)
    file(REAL_PATH /usr/share/doc/${package}/copyright licence)
    file(INSTALL ${licence} DESTINATION ${CMAKE_INSTALL_PREFIX}/share/doc/fst/licenses RENAME ${package})
  else()
    message(WARNING "fst: found no licence for ${path}; add it before passing this build on")
  endif()
endfunction()

# Installs what `commands` link to, but for libraries whose names match `system_pattern`.
function(fst_bundle commands system_pattern)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${commands} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES ${system_pattern})
  list(FILTER libraries EXCLUDE REGEX "/libfst[^/]*$")
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME soname)
    file(REAL_PATH ${library} real)
    file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/fst RENAME ${soname})
    fst_install_licence(${real})
  endforeach()
endfunction()
