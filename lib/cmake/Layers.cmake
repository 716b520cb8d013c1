# Each source folder is a layer: a static library that sees its own headers and those of the layers that it
# uses, and no others. An include that points up, or sideways, therefore doesn't compile.
#
# A layer's include path is a folder of links in the build tree, to just the headers that the layer adds.
#
#   fst_layer(NAME
#     [FOLDER path]         its headers; by default lib/NAME
#     [SOURCES folder]      its .cpp files; by default the same
#     [PUBLISHES header...] the headers of lib/include/fst that are visible from this layer upwards
#     [USES layer...]       must be defined already, so there can be no cycle
#     [LIBRARIES target...] third-party libraries, which its headers don't expose)
function(fst_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "FOLDER;SOURCES" "PUBLISHES;USES;LIBRARIES")
  if(NOT layer_FOLDER)
    set(layer_FOLDER ${PROJECT_SOURCE_DIR}/lib/${name})
  endif()
  if(NOT layer_SOURCES)
    set(layer_SOURCES ${layer_FOLDER})
  endif()

  set(view ${PROJECT_BINARY_DIR}/layers/${name}/lib)
  file(REMOVE_RECURSE ${view})
  file(MAKE_DIRECTORY ${view}/fst)
  file(CREATE_LINK ${layer_FOLDER} ${view}/${name} SYMBOLIC)
  foreach(header IN LISTS layer_PUBLISHES)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/lib/include/fst/${header}.hpp ${view}/fst/${header}.hpp SYMBOLIC)
  endforeach()

  file(GLOB sources CONFIGURE_DEPENDS ${layer_SOURCES}/*.cpp)
  add_library(fst_${name} STATIC ${sources})
  target_include_directories(fst_${name} PUBLIC ${view})
  target_compile_options(fst_${name} PRIVATE -fno-semantic-interposition)
  target_link_libraries(fst_${name} PUBLIC fmt::fmt Threads::Threads PRIVATE ${layer_LIBRARIES})
  foreach(lower IN LISTS layer_USES)
    if(NOT TARGET fst_${lower})
      message(FATAL_ERROR "fst: the layer ${name} can only use layers below it, and ${lower} is not one")
    endif()
    target_link_libraries(fst_${name} PUBLIC fst_${lower})
  endforeach()
endfunction()
