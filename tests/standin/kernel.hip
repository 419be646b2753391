// The smallest source that gives a library a true .hip_fatbin without ROCm's headers.
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
extern "C" __attribute__((global)) void fill(float *out) { out[0] = 1.0f; }
