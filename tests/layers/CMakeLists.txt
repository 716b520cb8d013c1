# Preprocesses `header` with a layer's own include path.
function(add_include_test name layer header)
  add_test(NAME ${name} COMMAND_EXPAND_LISTS COMMAND ${CMAKE_CXX_COMPILER} -std=c++20
    "-I$<JOIN:$<TARGET_PROPERTY:fst_${layer},INCLUDE_DIRECTORIES>,;-I>" -include ${header} -E -x c++ /dev/null -o /dev/null)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT LC_ALL=C)
endfunction()

# The layer `below` must not find a header of `owner`. The owner must, or a renamed header would pass too.
function(forbid_include below owner header)
  add_include_test(layers-${owner}-sees-itself ${owner} ${header})
  add_include_test(layers-${below}-cannot-see-${owner} ${below} ${header})
  set_tests_properties(layers-${below}-cannot-see-${owner} PROPERTIES
    PASS_REGULAR_EXPRESSION "${header}(: No such file|' file not found)")
endfunction()

forbid_include(sys options fst/options.hpp)
forbid_include(io checkpoint checkpoint/catalog.hpp)
forbid_include(plan backends backends/backend.hpp)
forbid_include(report io io/source.hpp)
forbid_include(pipeline api fst/fst.hpp)
