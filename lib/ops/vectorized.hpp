#pragma once

// Compiles a function, and all that it calls, a second time for processors with AVX2 and BMI2.
// The dynamic linker picks a clone before a sanitizer's runtime is ready, and Clang refuses to flatten one.
#if defined(__x86_64__) && !defined(FST_SANITIZED) && !defined(__clang__)
#define FST_VECTORIZED __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define FST_VECTORIZED
#endif
