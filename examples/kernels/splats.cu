// Paints 2-D Gaussians over each other, front to back. There is no backward kernel.

struct Splat {
  float x, y, log_width, log_height, angle, opacity, red, green, blue;
};

// What a pixel needs of a splat, which each block works out once.
struct Brush {
  float x, y, along_x, along_y, across_x, across_y, opacity, color[3];
};

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

constexpr int kSide = 8, kThreads = kSide * kSide;

__global__ void paint(const Splat* splats, float* picture, int count, int height, int width) {
  __shared__ Brush brushes[kThreads];
  const int column = blockIdx.x * kSide + threadIdx.x, row = blockIdx.y * kSide + threadIdx.y;
  const int own = threadIdx.y * kSide + threadIdx.x;
  const float side = max(height, width), x = (column + 0.5f) / side, y = (row + 0.5f) / side;
  float color[3] = {0, 0, 0}, light = 1;

  for (int start = 0; start < count; start += kThreads) {
    const Splat s = splats[min(start + own, count - 1)];
    const float c = cosf(s.angle), d = sinf(s.angle);
    const float along = expf(-s.log_width), across = expf(-s.log_height);
    brushes[own] = {s.x,         s.y,        c * along,          d * along,
                    -d * across, c * across, sigmoid(s.opacity), {s.red, s.green, s.blue}};
    __syncthreads();
    for (int k = 0; k < min(kThreads, count - start); ++k) {
      const Brush b = brushes[k];
      const float u = (x - b.x) * b.along_x + (y - b.y) * b.along_y;
      const float v = (x - b.x) * b.across_x + (y - b.y) * b.across_y;
      if (u * u + v * v > 16) continue;
      const float alpha = b.opacity * __expf(-0.5f * (u * u + v * v));
      for (int channel = 0; channel < 3; ++channel)
        color[channel] += light * alpha * b.color[channel];
      light *= 1 - alpha;
    }
    __syncthreads();
  }
  if (row >= height || column >= width) return;
  for (int channel = 0; channel < 3; ++channel) {
    picture[(row * width + column) * 3 + channel] = color[channel];
  }
}
