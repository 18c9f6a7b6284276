// A tensor with a shape and no data. Python does each operation on it, as operations.py defines.
#pragma once

#include <jaxkern/extension/checks.h>

#include <memory>

// clang-format off
// Each is a method and a function. Those of the second list also have a form that works in place.
#define JAXKERN_OPERATIONS(X) \
  X(view) X(view_as) X(reshape) X(reshape_as) X(flatten) X(permute) X(expand) X(expand_as) X(select) \
  X(narrow) X(slice) X(as_strided) X(contiguous) X(clone) X(detach) X(to) X(type_as) X(toType) X(cuda) \
  X(cpu) X(repeat) X(flip) X(roll) X(sum) X(mean) X(prod) X(amax) X(amin) X(argmax) X(argmin) X(argsort) \
  X(all) X(any) X(cumsum) X(softmax) X(matmul) X(mm) X(bmm) X(index_select) X(gather) X(index) X(maximum) \
  X(minimum) X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(logical_not) X(nonzero) X(masked_select) X(new_empty) \
  X(new_zeros) X(new_ones) X(new_full) X(empty_like) X(zeros_like) X(ones_like) X(full_like) X(where) \
  X(constant_pad_nd)
#define JAXKERN_IN_PLACE_OPERATIONS(X) \
  X(transpose) X(t) X(squeeze) X(unsqueeze) X(resize) X(resize_as) X(copy) X(fill) X(zero) X(add) X(sub) \
  X(mul) X(div) X(neg) X(pow) X(abs) X(exp) X(log) X(sqrt) X(rsqrt) X(square) X(reciprocal) X(sin) X(cos) \
  X(tanh) X(sigmoid) X(relu) X(floor) X(ceil) X(clamp) X(clamp_min) X(clamp_max) X(masked_fill) X(addmm) \
  X(index_put)
#define JAXKERN_FACTORIES(X) \
  X(empty) X(zeros) X(ones) X(full) X(arange) X(linspace) X(eye) X(tensor) X(scalar_tensor) X(empty_strided) \
  X(cat) X(stack)
#define JAXKERN_ARGUMENTS const Value& a = {}, const Value& b = {}, const Value& c = {}, const Value& d = {}

namespace at {

using jaxkern::extension::ask, jaxkern::extension::Site;

class Tensor {
 public:
  static constexpr const char* kKind = "tensor";

  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor& operator=(const Tensor&) & = default;
  void operator=(const Tensor& x) && { copy_(x); }
  void operator=(const Scalar& x) && { fill_(x); }

  static Tensor received() {
    using jaxkern::extension::receive;
    Tensor x;
    x.state_.reset(new State{receive<int>(), receive<ScalarType>(), receive<uintptr_t>(), receive<IntArrayRef>(), receive<IntArrayRef>()});
    return x;
  }
  friend Value to_value(const jaxkern::OneOf<Tensor> auto& x) { return x.defined() ? Value::tagged("tensor", x.state_->id) : Value(); }

  bool defined() const { return bool(state_); }
  const IntArrayRef& sizes() const { return state().sizes; }
  const IntArrayRef& strides() const { return state().strides; }
  const IntArrayRef& sym_sizes() const { return sizes(); }
  int64_t dim() const { return sizes().size(); }
  int64_t ndimension() const { return dim(); }
  int64_t size(int64_t axis, JAXKERN_CALLER) const { return sizes()[wrapped(axis, site)]; }
  int64_t sym_size(int64_t axis, JAXKERN_CALLER) const { return size(axis, site); }
  int64_t stride(int64_t axis, JAXKERN_CALLER) const { return strides()[wrapped(axis, site)]; }
  int64_t numel() const {
    int64_t product = defined();
    for (size_t i = 0; product && i < sizes().size(); ++i) product *= sizes()[i];
    return product;
  }
  int64_t element_size() const { return elementSize(scalar_type()); }
  int64_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * element_size(); }
  bool is_same_size(const Tensor& other) const { return sizes() == other.sizes(); }
  bool is_contiguous(MemoryFormat format = {}, JAXKERN_CALLER) const { return ask<bool>("is_contiguous", site, {*this, int(format)}); }
  bool is_non_overlapping_and_dense(JAXKERN_CALLER) const { return ask<bool>("is_dense", site, {*this}); }
  MemoryFormat suggest_memory_format() const { return MemoryFormat::Contiguous; }

  ScalarType scalar_type() const { return jaxkern::extension::last_typed = state().id, state().type; }
  TypeMeta dtype() const { return {scalar_type()}; }
  TypeMeta type() const { return dtype(); }
  bool is_floating_point() const { return isFloatingType(state().type); }
  bool is_complex() const { return state().type == kComplexFloat || state().type == kComplexDouble; }
  TensorOptions options() const { return TensorOptions(state().type).device(kCUDA); }
  Device device() const { return kCUDA; }
  Layout layout() const { return kStrided; }
  int get_device() const { return 0; }
  bool is_cuda() const { return true; }
  bool is_cpu() const { return false; }
  bool is_sparse() const { return false; }
  bool requires_grad() const { return false; }

  // The address is made up. Python knows it again among a kernel's arguments.
  template <class T = void>
  T* data_ptr(JAXKERN_CALLER) const {
    if constexpr (requires { CppTypeToScalarType<std::remove_const_t<T>>::value; }) {
      constexpr ScalarType kWanted = CppTypeToScalarType<std::remove_const_t<T>>::value;
      if (scalar_type() != kWanted) throw Error(c10::str("expected scalar type ", kWanted, " but found ", scalar_type()), site);
    }
    last_pointer_site = site;
    return reinterpret_cast<T*>(state().address);
  }
  template <class T = void> T* mutable_data_ptr(JAXKERN_CALLER) const { return data_ptr<T>(site); }
  template <class T = void> const T* const_data_ptr(JAXKERN_CALLER) const { return data_ptr<T>(site); }
  template <class T> T* data(JAXKERN_CALLER) const { return data_ptr<T>(site); }
  static inline Site last_pointer_site{"", 0};

  template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
  auto packed_accessor(JAXKERN_CALLER) const {
    if (dim() != kRank) throw Error(c10::str("an accessor expected ", kRank, " dims, but the tensor has ", dim()), site);
    GenericPackedTensorAccessor<T, kRank, Traits, Index> accessor{data_ptr<T>(site)};
    if (Index(numel()) != numel()) throw Error("the tensor has too many elements for a 32-bit accessor", site);
    std::copy_n(sizes().begin(), kRank, accessor.sizes);
    std::copy_n(strides().begin(), kRank, accessor.strides);
    return accessor;
  }
  template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits>
  auto packed_accessor32(JAXKERN_CALLER) const { return packed_accessor<T, kRank, Traits, int>(site); }
  template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits>
  auto packed_accessor64(JAXKERN_CALLER) const { return packed_accessor<T, kRank, Traits>(site); }
  template <class T, size_t kRank>
  TensorAccessor<T, kRank> accessor(JAXKERN_CALLER) const { fail("read", site, {"accessor()"}); }
  template <class T = Scalar> T item(JAXKERN_CALLER) const { fail("read", site, {"item()"}); }

#define JAXKERN_METHOD(name) \
  Tensor name(JAXKERN_ARGUMENTS, JAXKERN_CALLER) const { return ask<Tensor>("operate", site, {#name, *this, a, b, c, d}); }
#define JAXKERN_IN_PLACE_METHOD(name) \
  JAXKERN_METHOD(name) \
  Tensor& name##_(JAXKERN_ARGUMENTS, JAXKERN_CALLER) const { \
    state() = ask<Tensor>("operate", site, {#name "_", *this, a, b, c, d}).state(); \
    return const_cast<Tensor&>(*this); \
  }
#define JAXKERN_SELECTION(name, pairwise) \
  Tensor name(JAXKERN_CALLER) const { return a##name({}, {}, {}, {}, site); } \
  Tensor name(const Tensor& other, JAXKERN_CALLER) const { return pairwise(other, {}, {}, {}, site); } \
  std::tuple<Tensor, Tensor> name(int64_t axis, bool keeps = false, JAXKERN_CALLER) const { \
    return {a##name(axis, keeps, {}, {}, site), arg##name(axis, keeps, {}, {}, site)}; \
  }
#define JAXKERN_PARTS(name) \
  std::vector<Tensor> name(JAXKERN_ARGUMENTS, JAXKERN_CALLER) const { return ask<std::vector<Tensor>>("operate", site, {#name, *this, a, b, c, d}); }
  JAXKERN_OPERATIONS(JAXKERN_METHOD)
  JAXKERN_IN_PLACE_OPERATIONS(JAXKERN_IN_PLACE_METHOD)
  JAXKERN_SELECTION(max, maximum)
  JAXKERN_SELECTION(min, minimum)
  JAXKERN_PARTS(split)
  JAXKERN_PARTS(chunk)
  JAXKERN_PARTS(unbind)
  std::tuple<Tensor, Tensor> sort(int64_t axis = -1, bool descending = false, JAXKERN_CALLER) const {
    const Tensor order = argsort(axis, descending, {}, {}, site);
    return {gather(axis, order, {}, {}, site), order};
  }
  Tensor operator[](int64_t index) const { return select(0, index); }
  Tensor operator-() const { return neg(); }

 private:
  struct State {
    int id;
    ScalarType type;
    uintptr_t address;
    IntArrayRef sizes, strides;
  };

  State& state() const {
    if (!state_) throw Error("a tensor is undefined", Site("", 0));
    return *state_;
  }
  size_t wrapped(int64_t axis, Site site) const {
    if (axis < -dim() || axis >= dim()) throw Error(c10::str("dimension ", axis, " is out of range for a tensor of ", dim()), site, "IndexError");
    return axis < 0 ? axis + dim() : axis;
  }

  std::shared_ptr<State> state_;
};
using TensorBase = Tensor;
using TensorList = ArrayRef<Tensor>;

#define JAXKERN_FUNCTION(name) \
  inline Tensor name(const Tensor& x, JAXKERN_ARGUMENTS, JAXKERN_CALLER) { return x.name(a, b, c, d, site); } \
  inline Tensor& name##_out(const Tensor& out, const Tensor& x, JAXKERN_ARGUMENTS, JAXKERN_CALLER) { \
    const Tensor result = x.name(a, b, c, d, site); \
    return out.resize_as_(result, {}, {}, {}, site).copy_(result, {}, {}, {}, site); \
  }
#define JAXKERN_FACTORY(name) \
  inline Tensor name(JAXKERN_ARGUMENTS, JAXKERN_CALLER) { return ask<Tensor>("operate", site, {#name, a, b, c, d}); }
#define JAXKERN_FORWARDED(name) \
  template <class... Rest> auto name(const Tensor& x, Rest... rest) { return x.name(rest...); }
namespace functions {  // Apart, since at::cuda is a namespace.
JAXKERN_OPERATIONS(JAXKERN_FUNCTION)
JAXKERN_IN_PLACE_OPERATIONS(JAXKERN_FUNCTION)
JAXKERN_FACTORIES(JAXKERN_FACTORY)
JAXKERN_FORWARDED(max) JAXKERN_FORWARDED(min) JAXKERN_FORWARDED(sort) JAXKERN_FORWARDED(split) JAXKERN_FORWARDED(chunk)
}
using namespace functions;

template <class A, class B>
concept HasTensor = (jaxkern::kSame<A, Tensor> || jaxkern::kSame<B, Tensor>) &&
                    (std::is_convertible_v<A, Scalar> || std::is_convertible_v<B, Scalar> || jaxkern::kSame<A, B>);
#define JAXKERN_OPERATOR(op, name) \
  template <class A, class B> requires HasTensor<A, B> \
  Tensor operator op(const A& a, const B& b) { return ask<Tensor>("operate", Site("", 0), {#name, a, b}); }
#define JAXKERN_ARITHMETIC(op, name) \
  JAXKERN_OPERATOR(op, name) \
  inline Tensor& operator op##=(const Tensor& x, const Value& other) { return x.name##_(other); }
JAXKERN_ARITHMETIC(+, add) JAXKERN_ARITHMETIC(-, sub) JAXKERN_ARITHMETIC(*, mul) JAXKERN_ARITHMETIC(/, div)
JAXKERN_OPERATOR(==, eq) JAXKERN_OPERATOR(!=, ne) JAXKERN_OPERATOR(<, lt) JAXKERN_OPERATOR(<=, le)
JAXKERN_OPERATOR(>, gt) JAXKERN_OPERATOR(>=, ge)

namespace indexing {
constexpr nullopt_t None = nullopt;
constexpr const char* Ellipsis = "...";
struct Slice {
  Slice(optional<int64_t> start = {}, optional<int64_t> stop = {}, optional<int64_t> step = {}) : parts{start, stop, step} {}
  friend Value to_value(const jaxkern::OneOf<Slice> auto& slice) { return Value::tagged("slice", slice.parts); }
  Value parts;
};
}

// The checks of ATen/TensorUtils.h.
using CheckedFrom = const char*;
struct TensorArg {
  Tensor tensor;
  const char* name;
  int position;

  TensorArg(const Tensor& tensor, const char* name, int position) : tensor(tensor), name(name), position(position) {}
  const Tensor* operator->() const { return &tensor; }
};
inline void checkAllSameGPU(CheckedFrom, std::initializer_list<TensorArg>) {}
inline void checkSameGPU(CheckedFrom, const TensorArg&, const TensorArg&) {}
inline void checkScalarType(CheckedFrom from, const TensorArg& x, ScalarType type, JAXKERN_CALLER) {
  if (x->scalar_type() != type) throw Error(c10::str(from, " expected ", x.name, " to be ", type, ", but it is ", x->scalar_type()), site);
}
inline void checkAllSameType(CheckedFrom from, std::initializer_list<TensorArg> all, JAXKERN_CALLER) {
  for (const TensorArg& x : all) checkScalarType(from, x, all.begin()->tensor.scalar_type(), site);
}
inline void checkSameType(CheckedFrom from, const TensorArg& a, const TensorArg& b, JAXKERN_CALLER) { checkAllSameType(from, {a, b}, site); }
inline void checkAllContiguous(CheckedFrom from, std::initializer_list<TensorArg> all, JAXKERN_CALLER) {
  for (const TensorArg& x : all) if (!x->is_contiguous()) throw Error(c10::str(from, " expected ", x.name, " to be contiguous"), site);
}

inline optional<Device> device_of(const optional<Tensor>&) { return Device(kCUDA); }
struct Context {
  void alertNotDeterministic(string_view) const {}
  bool deterministicAlgorithms() const { return false; }
};
inline Context globalContext() { return {}; }
struct NoGradGuard {};

}  // namespace at

namespace torch::nn::functional {
struct PadFuncOptions {
  IntArrayRef widths;
  double fill = 0;

  PadFuncOptions(std::vector<int64_t> widths) : widths(widths) {}
  PadFuncOptions& value(double x) { return fill = x, *this; }
};
inline Tensor pad(const Tensor& x, const PadFuncOptions& options) { return x.constant_pad_nd(options.widths, options.fill); }
}

namespace torch::autograd {
inline void increment_version(const Tensor&) {}
}
// clang-format on
