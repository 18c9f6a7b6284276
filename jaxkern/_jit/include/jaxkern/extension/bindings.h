// pybind11's and torch.library's ways to name an extension's functions. Each is reported to Python
// as it is bound.
#pragma once

#include <jaxkern/extension/tensor.h>

#include <functional>

namespace jaxkern::extension {

// Each receives its arguments, and gives its result.
inline std::vector<std::function<Value()>> functions;
inline std::vector<void (*)()> binders;

template <class Result, class... Parameter>
void add_function(const std::string& name, std::function<Result(Parameter...)> function,
                  const std::vector<Value>& keywords) {
  const std::vector<Value> kinds = {kind_of<std::remove_cvref_t<Parameter>>()...};
  send("function", Site("", 0), {name, kinds, keywords});
  functions.push_back([function]() -> Value {
    std::tuple<std::remove_cvref_t<Parameter>...> given{
        receive<std::remove_cvref_t<Parameter>>()...};
    const auto call = [&](auto&... x) -> Result {
      return function(static_cast<Parameter&&>(x)...);
    };
    if constexpr (std::is_void_v<Result>) {
      return std::apply(call, given), Value();
    } else {
      return Value{std::apply(call, given)};
    }
  });
}

}  // namespace jaxkern::extension

// clang-format off
namespace pybind11 {

using jaxkern::extension::Site, jaxkern::extension::Value;

struct arg {
  std::vector<Value> name_and_default;

  arg(const char* name) : name_and_default{Value(name)} {}
  template <class T> arg operator=(const T& value) { return name_and_default.push_back(Value(value)), *this; }
  arg noconvert(bool = true) const { return *this; }
  arg none(bool = true) const { return *this; }
};
namespace literals {
inline arg operator""_a(const char* name, size_t) { return name; }
}
inline std::nullopt_t none() { return std::nullopt; }
struct kw_only {};
struct gil_scoped_release {};
template <class...> struct call_guard {};
template <class T> T int_(T x) { return x; }
inline double float_(double x) { return x; }
template <class... Parameter>
constexpr auto overload_cast = []<class Result>(Result (*function)(Parameter...)) { return function; };
struct value_error : c10::Error {
  value_error(const std::string& message, JAXKERN_CALLER) : Error(message, site, "ValueError") {}
};

struct module_ {
  struct Attribute {
    const char* name;
    template <class T> void operator=(const T& value) const { send("constant", Site("", 0), {name, value}); }
  };

  template <class Function, class... Extra>
  module_& def(const char* name, Function function, const Extra&... extras) {
    std::vector<Value> keywords;
    [[maybe_unused]] const auto add = [&]<class T>(const T& extra) {
      if constexpr (std::is_same_v<T, arg>) keywords.push_back(Value(extra.name_and_default));
    };
    (add(extras), ...);
    jaxkern::extension::add_function(name, std::function(function), keywords);
    return *this;
  }
  Attribute attr(const char* name) const { return {name}; }
  Attribute doc() const { return {"__doc__"}; }
};
using module = module_;

template <class Enum>
struct enum_ {
  const char* name;

  enum_(const module_&, const char* name, const auto&...) : name(name) {}
  enum_& value(const char* member, Enum x, const char* = "") { return send("enum", Site("", 0), {name, member, int64_t(x)}), *this; }
  enum_& export_values() { return *this; }
};

}  // namespace pybind11
namespace py = pybind11;

namespace torch {

template <class Function> Function wrap_pybind_function(Function function) { return function; }

struct Library {
  std::string_view key;  // The kind of device, or of pass, that its implementations are for.

  Library& def(const char* schema) { return send("schema", Site("", 0), {schema}), *this; }
  template <class Function> requires requires(Function function) { std::function(function); }
  Library& def(const char* schema, Function function) { return def(schema).impl(schema, function); }
  Library& impl(const char* name, auto function) { return impl(name, kCUDA, function); }
  Library& impl(const char* name, DeviceType device, auto function) {
    const bool is_ours = key == "CUDA" || key == "" || key.starts_with("Composite");
    if (is_ours && device == kCUDA) jaxkern::extension::add_function(name, std::function(function), {});
    return *this;
  }
  void set_python_module(const char*) {}
};

}  // namespace torch

#define JAXKERN_JOINED(a, b) a##b
#define JAXKERN_BINDER(number, Type, variable, ...) \
  static void JAXKERN_JOINED(jaxkern_bind, number)(Type&); \
  [[maybe_unused]] static const bool JAXKERN_JOINED(jaxkern_is_bound, number) = (jaxkern::extension::binders.push_back([] { \
    Type binder{__VA_ARGS__}; \
    JAXKERN_JOINED(jaxkern_bind, number)(binder); \
  }), true); \
  static void JAXKERN_JOINED(jaxkern_bind, number)(Type& variable)
#define PYBIND11_MODULE(name, variable, ...) JAXKERN_BINDER(__COUNTER__, pybind11::module_, variable)
#define TORCH_LIBRARY(name, variable) JAXKERN_BINDER(__COUNTER__, torch::Library, variable)
#define TORCH_LIBRARY_FRAGMENT TORCH_LIBRARY
#define TORCH_LIBRARY_IMPL(name, key, variable) JAXKERN_BINDER(__COUNTER__, torch::Library, variable, #key)
#define TORCH_SELECTIVE_SCHEMA(text) text
#define TORCH_SELECTIVE_NAME(text) text
#define TORCH_FN(function) function
// clang-format on
