// What NVRTC gives a kernel without any header. It is included before every simulated kernel.
#pragma once

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

extern "C" {
float erff(float);
float expf(float);
float fabsf(float);
float fmaxf(float, float);
float fminf(float, float);
float log1pf(float);
float logf(float);
float sqrtf(float);
}
