# Compiles the built-in rules into the library, so that an install needs no data files.

file(GLOB_RECURSE rule_files CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${rule_files})
set(rule_entries "")
foreach(rule_file IN LISTS rule_files)
  cmake_path(RELATIVE_PATH rule_file BASE_DIRECTORY ${CMAKE_CURRENT_LIST_DIR} OUTPUT_VARIABLE rule_name)
  file(READ ${rule_file} rule_text)
  string(APPEND rule_entries "{\"${rule_name}\", R\"json(${rule_text})json\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/builtin_rules.inc CONTENT "@rule_entries@" @ONLY)
target_include_directories(fst_plan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
