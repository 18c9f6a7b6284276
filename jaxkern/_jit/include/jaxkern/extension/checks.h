// PyTorch's macros that check a condition or dispatch on a dtype.
#pragma once

#include <jaxkern/extension/types.h>

#include <sstream>
#include <stdexcept>

namespace c10 {

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  ((out << parts), ...);
  return out.str();
}

struct Error : std::runtime_error {
  jaxkern::extension::Site site;
  const char* python_type;

  Error(const std::string& message, jaxkern::extension::Site site,
        const char* python_type = "RuntimeError")
      : runtime_error(message), site(site), python_type(python_type) {}
};

}  // namespace c10

// clang-format off
#define JAXKERN_THROW(type, ...) throw c10::Error(c10::str(__VA_ARGS__), jaxkern::extension::Site(__FILE__, __LINE__), type)
#define JAXKERN_FIRST(first, ...) first
#define JAXKERN_REQUIRE(type, condition, ...) \
  if (!(condition)) { JAXKERN_THROW(type, JAXKERN_FIRST(__VA_OPT__(c10::str(__VA_ARGS__), ) "expected " #condition " to be true")); }
#define TORCH_CHECK(...) JAXKERN_REQUIRE("RuntimeError", __VA_ARGS__)
#define TORCH_CHECK_VALUE(...) JAXKERN_REQUIRE("ValueError", __VA_ARGS__)
#define TORCH_CHECK_TYPE(...) JAXKERN_REQUIRE("TypeError", __VA_ARGS__)
#define TORCH_CHECK_INDEX(...) JAXKERN_REQUIRE("IndexError", __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(...) JAXKERN_REQUIRE("NotImplementedError", __VA_ARGS__)
#define TORCH_CHECK_EQ(a, b) TORCH_CHECK((a) == (b))
#define TORCH_CHECK_NE(a, b) TORCH_CHECK((a) != (b))
#define TORCH_CHECK_LE(a, b) TORCH_CHECK((a) <= (b))
#define TORCH_CHECK_LT(a, b) TORCH_CHECK((a) < (b))
#define TORCH_CHECK_GE(a, b) TORCH_CHECK((a) >= (b))
#define TORCH_CHECK_GT(a, b) TORCH_CHECK((a) > (b))
#define CHECK_EQ TORCH_CHECK_EQ  // Older versions of PyTorch had these too.
#define CHECK_NE TORCH_CHECK_NE
#define CHECK_LE TORCH_CHECK_LE
#define CHECK_LT TORCH_CHECK_LT
#define CHECK_GE TORCH_CHECK_GE
#define CHECK_GT TORCH_CHECK_GT
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_CHECK TORCH_CHECK
#define AT_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ERROR(...) do { JAXKERN_THROW("RuntimeError", __VA_ARGS__); } while (false)
#define TORCH_WARN(...) std::fprintf(stderr, "%s\n", c10::str(__VA_ARGS__).c_str())
#define TORCH_WARN_ONCE TORCH_WARN
#define C10_CUDA_CHECK(status) do { TORCH_CHECK((status) == cudaSuccess) } while (false)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() void()
#define C10_LIKELY(condition) (condition)
#define C10_UNLIKELY(condition) (condition)
#define TORCH_API

#define AT_DISPATCH_SWITCH(type, name, ...) \
  [&] { \
    const c10::ScalarType jaxkern_type = type; \
    switch (jaxkern_type) { \
      __VA_ARGS__ \
      default: JAXKERN_THROW("NotImplementedError", name, " is not implemented for ", jaxkern_type); \
    } \
  }()
#define AT_PRIVATE_CASE_TYPE_USING_HINT(type, Name, ...) \
  case type: { using Name [[maybe_unused]] = c10::impl::ScalarTypeToCPPTypeT<type>; return __VA_ARGS__(); }
#define AT_DISPATCH_CASE(type, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(type, scalar_t, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES(...) AT_DISPATCH_CASE(c10::kFloat, __VA_ARGS__) AT_DISPATCH_CASE(c10::kDouble, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) AT_DISPATCH_CASE(c10::kHalf, __VA_ARGS__) AT_DISPATCH_CASE(c10::kBFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
  AT_DISPATCH_CASE(c10::kByte, __VA_ARGS__) AT_DISPATCH_CASE(c10::kChar, __VA_ARGS__) AT_DISPATCH_CASE(c10::kShort, __VA_ARGS__) \
  AT_DISPATCH_CASE(c10::kInt, __VA_ARGS__) AT_DISPATCH_CASE(c10::kLong, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__)

// A family of dtypes, and from none to three more.
#define JAXKERN_DISPATCH0(family, type, name, ...) AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__))
#define JAXKERN_DISPATCH1(family, a, type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__))
#define JAXKERN_DISPATCH2(family, a, b, type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__))
#define JAXKERN_DISPATCH3(family, a, b, c, type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__) AT_DISPATCH_CASE(c, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES(...) JAXKERN_DISPATCH0(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) JAXKERN_DISPATCH1(FLOATING_TYPES, c10::kHalf, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) JAXKERN_DISPATCH1(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) JAXKERN_DISPATCH2(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) JAXKERN_DISPATCH0(REDUCED_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) JAXKERN_DISPATCH0(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES_AND(...) JAXKERN_DISPATCH1(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) JAXKERN_DISPATCH0(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) JAXKERN_DISPATCH1(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) JAXKERN_DISPATCH2(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND3(...) JAXKERN_DISPATCH3(ALL_TYPES, __VA_ARGS__)
// Without the complex dtypes, which are then reported as not implemented.
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES AT_DISPATCH_FLOATING_TYPES
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX AT_DISPATCH_ALL_TYPES
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2 AT_DISPATCH_ALL_TYPES_AND2
#define AT_DISPATCH_INDEX_TYPES(type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_PRIVATE_CASE_TYPE_USING_HINT(c10::kInt, index_t, __VA_ARGS__) AT_PRIVATE_CASE_TYPE_USING_HINT(c10::kLong, index_t, __VA_ARGS__))
// clang-format on
