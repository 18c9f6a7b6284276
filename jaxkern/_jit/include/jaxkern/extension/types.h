// PyTorch's small types: dtypes, devices, options and lists of sizes. Every tensor is on one GPU.
#pragma once

#include <jaxkern/extension/channel.h>
#include <jaxkern/torch.h>

#include <ostream>

// In the order of DTYPES in tensors.py.
// clang-format off
#define JAXKERN_SCALAR_TYPES(X) \
  X(Byte, uint8_t) X(Char, int8_t) X(Short, int16_t) X(Int, int32_t) X(Long, int64_t) \
  X(Half, c10::Half) X(Float, float) X(Double, double) X(Bool, bool) X(BFloat16, c10::BFloat16) \
  X(UInt16, uint16_t) X(UInt32, uint32_t) X(UInt64, uint64_t)
// clang-format on

namespace c10 {

using jaxkern::extension::Value;
using std::make_optional, std::nullopt, std::nullopt_t, std::optional, std::string_view;

// clang-format off
#define JAXKERN_NAME(name, T) name,
enum class ScalarType { JAXKERN_SCALAR_TYPES(JAXKERN_NAME) ComplexFloat, ComplexDouble, ComplexHalf, Float8_e4m3fn, Float8_e5m2, Undefined };
#undef JAXKERN_NAME

template <class T> struct CppTypeToScalarType;
namespace impl {
template <ScalarType kType> struct ScalarTypeToCPPType;
template <ScalarType kType> using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<kType>::type;
}
#define JAXKERN_CONSTANTS(name, T) \
  constexpr ScalarType k##name = ScalarType::name; \
  template <> struct CppTypeToScalarType<T> : std::integral_constant<ScalarType, k##name> {}; \
  template <> struct impl::ScalarTypeToCPPType<k##name> { using type = T; };
JAXKERN_SCALAR_TYPES(JAXKERN_CONSTANTS)
#undef JAXKERN_CONSTANTS
constexpr ScalarType kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr ScalarType kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr ScalarType kU8 = kByte, kI32 = kInt, kI64 = kLong, kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
constexpr ScalarType kComplexFloat = ScalarType::ComplexFloat, kComplexDouble = ScalarType::ComplexDouble;
constexpr ScalarType kFloat8_e4m3fn = ScalarType::Float8_e4m3fn, kFloat8_e5m2 = ScalarType::Float8_e5m2;

inline const char* toString(ScalarType type) {
#define JAXKERN_NAME(name, T) #name,
  constexpr const char* kNames[] = {JAXKERN_SCALAR_TYPES(JAXKERN_NAME) "ComplexFloat", "ComplexDouble", "ComplexHalf", "Float8_e4m3fn", "Float8_e5m2", "Undefined"};
#undef JAXKERN_NAME
  return kNames[int(type)];
}
inline size_t elementSize(ScalarType type) {
#define JAXKERN_SIZE(name, T) sizeof(T),
  constexpr size_t kSizes[] = {JAXKERN_SCALAR_TYPES(JAXKERN_SIZE) 8, 16, 4, 1, 1, 0};
#undef JAXKERN_SIZE
  return kSizes[int(type)];
}
inline bool isFloatingType(ScalarType type) { return type == kHalf || type == kBFloat16 || type == kFloat || type == kDouble; }
inline std::ostream& operator<<(std::ostream& out, ScalarType type) { return out << toString(type); }
inline Value to_value(jaxkern::OneOf<ScalarType> auto type) { return Value::tagged("dtype", int(type)); }
inline const char* kind_of_enum(jaxkern::OneOf<ScalarType> auto) { return "dtype"; }

// What both dtype() and the older type() give.
struct TypeMeta {
  ScalarType type;

  TypeMeta(ScalarType type) : type(type) {}
  operator ScalarType() const { return type; }
  ScalarType toScalarType() const { return type; }
  ScalarType scalarType() const { return type; }
  size_t itemsize() const { return elementSize(type); }
  const char* name() const { return toString(type); }
  bool is_cuda() const { return true; }
  friend Value to_value(jaxkern::OneOf<TypeMeta> auto meta) { return meta.type; }
};
inline ScalarType typeMetaToScalarType(TypeMeta meta) { return meta; }

enum class DeviceType { CPU, CUDA, Meta };
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA, kMeta = DeviceType::Meta;
using DeviceIndex = int;

struct Device {
  DeviceType kind;

  Device(DeviceType kind, int = 0) : kind(kind) {}
  Device(const char* name) : kind(string_view(name) == "cpu" ? kCPU : kCUDA) {}
  DeviceType type() const { return kind; }
  int index() const { return 0; }
  bool is_cuda() const { return kind == kCUDA; }
  bool is_cpu() const { return kind == kCPU; }
  std::string str() const { return is_cuda() ? "cuda:0" : "cpu"; }
  bool operator==(const Device&) const = default;
  friend std::ostream& operator<<(std::ostream& out, Device device) { return out << device.str(); }
};
inline Value to_value(jaxkern::OneOf<Device, DeviceType> auto device) { return Value::tagged("on_gpu", Device(device).is_cuda()); }

enum class MemoryFormat { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class Layout { Strided };
constexpr Layout kStrided = Layout::Strided;
inline Value to_value(jaxkern::OneOf<MemoryFormat> auto format) { return Value::tagged("format", int(format)); }

class TensorOptions {
 public:
  TensorOptions() = default;
  TensorOptions(ScalarType type) : type_(type) {}
  TensorOptions(TypeMeta type) : type_(type.type) {}
  TensorOptions(Device device) : device_(device) {}
  TensorOptions(DeviceType device) : device_(device) {}

  TensorOptions dtype(optional<ScalarType> type) const { auto own = *this; own.type_ = type; return own; }
  template <class T> TensorOptions dtype() const { return dtype(CppTypeToScalarType<T>::value); }
  TensorOptions device(Device device, int = 0) const { auto own = *this; own.device_ = device; return own; }
  TensorOptions memory_format(MemoryFormat format) const { auto own = *this; own.format_ = format; return own; }
  TensorOptions layout(Layout) const { return *this; }
  TensorOptions requires_grad(bool) const { return *this; }
  TensorOptions pinned_memory(bool) const { return *this; }
  TypeMeta dtype() const { return {type_.value_or(kFloat)}; }
  Device device() const { return device_.value_or(kCUDA); }

  friend Value to_value(jaxkern::OneOf<TensorOptions> auto own) { return Value::tagged("options", {own.type_, own.device_, own.format_}); }

 private:
  optional<ScalarType> type_;
  optional<Device> device_;
  optional<MemoryFormat> format_;
};
inline TensorOptions dtype(ScalarType type) { return type; }
template <class T> TensorOptions dtype() { return CppTypeToScalarType<T>::value; }
inline TensorOptions device(Device device) { return device; }

// It owns its items, and so serves for the small vectors too.
template <class T>
struct ArrayRef : std::vector<T> {
  using Items = std::vector<T>;
  ArrayRef() = default;
  ArrayRef(std::initializer_list<T> items) : Items(items) {}
  ArrayRef(const Items& items) : Items(items) {}
  ArrayRef(const T& item) : Items{item} {}
  template <size_t kSize> ArrayRef(const std::array<T, kSize>& items) : Items(items.begin(), items.end()) {}
  template <class From> ArrayRef(const From* first, size_t count) : Items(first, first + count) {}
  template <std::input_iterator From> ArrayRef(From first, From end) : Items(first, end) {}

  Items vec() const { return *this; }
  bool equals(const ArrayRef& other) const { return vec() == other.vec(); }
  ArrayRef slice(size_t first) const { return slice(first, this->size() - first); }
  ArrayRef slice(size_t first, size_t count) const {
    if (first > this->size() || count > this->size() - first) throw std::out_of_range("a slice of sizes is out of range");
    return ArrayRef(this->data() + first, count);
  }
  void append(const ArrayRef& more) { append(more.begin(), more.end()); }
  template <class From> void append(From first, From end) { this->insert(this->end(), first, end); }
  friend std::ostream& operator<<(std::ostream& out, const ArrayRef& items) { return out << Value(items).json; }
};
using IntArrayRef = ArrayRef<int64_t>;
using IntList = IntArrayRef;
using DimVector = IntArrayRef;
using SymInt = int64_t;
using SymIntArrayRef = IntArrayRef;
template <class T> using List = ArrayRef<T>;

struct Scalar {
  static constexpr const char* kKind = "scalar";
  long double number = 0;
  bool is_whole = true;

  Scalar() = default;
  template <std::convertible_to<double> T> Scalar(T x) : number(+x), is_whole(std::is_integral_v<T>) {}
  static Scalar received() {
    using jaxkern::extension::receive;
    return receive<bool>() ? Scalar(receive<int64_t>()) : Scalar(receive<double>());
  }
  template <class T> T to() const { return is_whole ? T(int64_t(number)) : T(double(number)); }
  float toFloat() const { return number; }
  double toDouble() const { return number; }
  int toInt() const { return number; }
  int64_t toLong() const { return number; }
  friend Value to_value(jaxkern::OneOf<Scalar> auto x) { return x.is_whole ? Value(x.toLong()) : Value(x.toDouble()); }
};

template <class T> std::vector<T> irange(std::type_identity_t<T> first, T end) {
  std::vector<T> numbers;
  while (first < end) numbers.push_back(first++);
  return numbers;
}
template <class T> std::vector<T> irange(T end) { return irange<T>(0, end); }
// clang-format on

}  // namespace c10
