#pragma once

// Code that is slow to compile lives in .ipp files. Headers include them unless
// STINT_SEPARATE_COMPILATION is set, as it is for whatever links stint::compiled.
#ifdef STINT_SEPARATE_COMPILATION
#define STINT_INLINE
#else
#define STINT_INLINE inline
#ifdef __CUDACC__
#error "nvcc cannot compile stint's dependencies: link stint::compiled instead of stint::stint"
#endif
#endif

#ifdef __CUDACC__
#define STINT_HOST_DEVICE __host__ __device__
#else
#define STINT_HOST_DEVICE
#endif

namespace stint {

inline constexpr const char* release = "0.1.0";

}  // namespace stint
