# A target for each parser. scripts/fuzz.sh links them with libFuzzer; every other build replays their seeds.
option(FST_LIBFUZZER "Link the fuzz targets with libFuzzer (needs Clang)" OFF)

if(FST_LIBFUZZER)
  add_library(fst_fuzz_driver OBJECT libfuzzer.cpp)
  target_link_options(fst_fuzz_driver PUBLIC -fsanitize=fuzzer)
else()
  add_compile_options(-O0)
  add_library(fst_fuzz_driver OBJECT replay.cpp)
endif()
target_link_libraries(fst_fuzz_driver PUBLIC fst_whole)

foreach(parser IN ITEMS header index json manifest layout)
  add_executable(fuzz-${parser} ${parser}.cpp)
  target_link_libraries(fuzz-${parser} PRIVATE fst_fuzz_driver)
  set_target_properties(fuzz-${parser} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${parser}/*)
  add_test(NAME fuzz-${parser} COMMAND fuzz-${parser} ${seeds})
endforeach()
