// Ordinary kernels with no backward pass, whose gradients the bench derives.

__global__ void bilinear(const float* image, const float2* points, float* samples, int height,
                         int width, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float2 point = points[i];
  const int row = min(max(int(floorf(point.x)), 0), height - 2);
  const int column = min(max(int(floorf(point.y)), 0), width - 2);
  const float down = point.x - row, right = point.y - column;
  const float* corner = image + row * width + column;
  samples[i] = (1 - down) * ((1 - right) * corner[0] + right * corner[1]) +
               down * ((1 - right) * corner[width] + right * corner[width + 1]);
}

__device__ float block_sum(float x) {
  __shared__ float warp_sums[32];
  for (int bits = 16; bits; bits /= 2) x += __shfl_xor_sync(~0u, x, bits);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = x;
  __syncthreads();
  x = threadIdx.x % 32 < blockDim.x / 32 ? warp_sums[threadIdx.x % 32] : 0;
  for (int bits = 16; bits; bits /= 2) x += __shfl_xor_sync(~0u, x, bits);
  return x;
}

__global__ void layer_norm(const float* x, const float* weight, const float* bias, float* y,
                           int width) {
  x += size_t(blockIdx.x) * width;
  y += size_t(blockIdx.x) * width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[i];
  const float mean = block_sum(sum) / width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
  const float scale = rsqrtf(block_sum(squares) / width + 1e-5f);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  }
}

// A body is its position and its mass.
__global__ void forces(const float4* bodies, float3* accelerations, int count) {
  extern __shared__ float4 tile[];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float4 own = bodies[min(i, count - 1)];
  float3 sum = {0, 0, 0};
  for (int start = 0; start < count; start += blockDim.x) {
    const int j = start + threadIdx.x;
    tile[threadIdx.x] = j < count ? bodies[j] : float4{0, 0, 0, 0};
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < blockDim.x; ++k) {
      const float4 other = tile[k];
      const float x = other.x - own.x, y = other.y - own.y, z = other.z - own.z;
      const float inverse = rsqrtf(x * x + y * y + z * z + 0.01f);
      const float pull = other.w * inverse * inverse * inverse;
      sum.x += pull * x, sum.y += pull * y, sum.z += pull * z;
    }
    __syncthreads();
  }
  if (i < count) accelerations[i] = sum;
}
