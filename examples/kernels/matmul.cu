#include <mma.h>

// Each block computes a TILE by TILE tile of c, with a thread for each element.
template <class T, int TILE>
__global__ void matmul(const T* a, const T* b, T* c, int m, int k, int n) {
  __shared__ T a_tile[TILE][TILE], b_tile[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y;
  const size_t row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;

  T sum = 0;
  for (size_t start = 0; start < k; start += TILE) {
    a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : T(0);
    b_tile[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : T(0);
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

// Each warp computes a 64 by 64 tile of c from 16 by 16 fragments. Sizes are multiples of 64.
__global__ void tensor_matmul(const half* a, const half* b, float* c, int k, int n) {
  using namespace nvcuda::wmma;
  const size_t top = blockIdx.y * 64, left = blockIdx.x * 64;
  fragment<matrix_a, 16, 16, 16, half, row_major> a_parts[4];
  fragment<matrix_b, 16, 16, 16, half, row_major> b_parts[4];
  fragment<accumulator, 16, 16, 16, float> sums[16];

#pragma unroll
  for (int i = 0; i < 16; ++i) fill_fragment(sums[i], 0);
  for (size_t start = 0; start < k; start += 16) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_matrix_sync(a_parts[i], a + (top + 16 * i) * k + start, k);
      load_matrix_sync(b_parts[i], b + start * n + left + 16 * i, n);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) mma_sync(sums[i], a_parts[i / 4], b_parts[i % 4], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    store_matrix_sync(c + (top + i / 4 * 16) * n + left + i % 4 * 16, sums[i], n, mem_row_major);
  }
}
