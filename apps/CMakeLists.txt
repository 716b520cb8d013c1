include(fst-bench/Build.cmake OPTIONAL)
include(python/Build.cmake OPTIONAL)
