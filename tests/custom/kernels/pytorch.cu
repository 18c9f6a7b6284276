// An extension as PyTorch's users write one.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <unordered_map>

enum class Shape { kSquare, kCube };
static std::unordered_map<std::string, int> calls;  // No kernel reaches this.

template <class T>
__global__ void power_kernel(torch::PackedTensorAccessor32<T, 2> x, T* y, Shape shape, float gain) {
  const int row = blockIdx.x, column = threadIdx.x;
  const T v = x[row][column];
  y[row * x.size(1) + column] = T(gain) * (shape == Shape::kCube ? v * v * v : v * v);
}

torch::Tensor power(const torch::Tensor& x, Shape shape, double gain) {
  TORCH_CHECK(x.is_cuda() && x.dim() == 2, "x must be a matrix, not of rank ", x.dim());
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  ++calls["power"];
  auto y = torch::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "power", [&] {
    power_kernel<<<x.size(0), x.size(1), 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 2>(), y.data_ptr<scalar_t>(), shape, gain);
  });
  return y;
}

struct Lookup {
  const float* table;
  const int64_t* index;
  float* found;
  int width;
  float gain;
};

__global__ void lookup_kernel(Lookup p) {
  p.found[blockIdx.x * p.width + threadIdx.x] =
      p.gain * p.table[p.index[blockIdx.x] * p.width + threadIdx.x];
}

// Two launches, the first from a view with strides, and PyTorch's operations after them.
std::tuple<torch::Tensor, torch::Tensor> pooled(torch::Tensor table, torch::Tensor index,
                                                c10::optional<torch::Tensor> bias) {
  const auto squares = power(table.t(), Shape::kSquare, 1);
  auto found = squares.new_empty({index.numel(), squares.size(1)});
  const Lookup lookup{squares.data_ptr<float>(), index.data_ptr<int64_t>(), found.data_ptr<float>(),
                      int(found.size(1)), 0.5f};
  lookup_kernel<<<index.numel(), found.size(1)>>>(lookup);
  if (bias) found.add_(*bias);
  return {found.sum(0), index + 1};
}

__global__ void add_kernel(float* total, float* term) { total[threadIdx.x] += term[threadIdx.x]; }

void running_sum(torch::Tensor x) {
  for (int row = 1; row < x.size(0); ++row) {
    add_kernel<<<1, x.size(1)>>>(x[row].data_ptr<float>(),
                                 x.data_ptr<float>() + (row - 1) * x.size(1));
  }
}

torch::Tensor first_rows(torch::Tensor x, torch::Tensor count) {
  return x.narrow(0, 0, count.item<int>());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  py::enum_<Shape>(m, "Shape").value("SQUARE", Shape::kSquare).value("CUBE", Shape::kCube);
  m.def("power", &power, py::arg("x"), py::arg("shape"), py::arg("gain") = 1.0);
  m.def("pooled", &pooled);
  m.def("running_sum", &running_sum);
  m.def("first_rows", &first_rows);
}
