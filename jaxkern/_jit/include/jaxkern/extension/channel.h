// How an extension's host code, which runs in a process of its own, talks to the Python that traces
// it. It sends lines of JSON, and is sent words whose types it knows. wrapper.py is the other end.
#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace jaxkern::extension {

// As a default argument, the place of the call.
struct Site {
  const char* file;
  int line;

  explicit Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
};
#define JAXKERN_CALLER \
  ::jaxkern::extension::Site site = ::jaxkern::extension::Site(__builtin_FILE(), __builtin_LINE())

template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;
template <class T>
concept Text = std::is_convertible_v<T, std::string_view> && !std::is_null_pointer_v<T>;
template <class T>
concept List = !Text<T> && requires(T x) { x.begin(), x.end(); };

inline std::string quoted(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char c : text) {
    char escaped[8];
    std::snprintf(escaped, sizeof(escaped), c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
    json += escaped;
  }
  return json + '"';
}

// Anything that can be sent. As a parameter, it takes braced lists too.
struct Value {
  std::string json = "null";

  Value() = default;
  Value(std::initializer_list<Value> items) : json(list_of(items)) {}
  Value(std::nullopt_t) {}
  Value(Site site) : Value{site.file, site.line} {}
  template <class T>
  Value(const T& x) {
    if constexpr (requires { to_value(x); }) {
      json = to_value(x).json;
    } else if constexpr (std::is_same_v<T, bool>) {
      json = x ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
      json = std::to_string(x);
    } else if constexpr (std::is_enum_v<T>) {
      json = std::to_string(int64_t(x));
    } else if constexpr (Text<T>) {
      json = quoted(x);
    } else if constexpr (kIsOptional<T>) {
      if (x) json = Value(*x).json;
    } else if constexpr (List<T>) {
      json = list_of(x);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      json = std::apply(
          [](const auto&... items) { return list_of(std::vector<Value>{Value(items)...}); }, x);
    } else if constexpr (std::is_convertible_v<T, double>) {
      char digits[32];
      std::snprintf(digits, sizeof(digits), "%a", double(x));
      json = tagged("float", digits).json;
    } else {
      json = tagged("unknown", 0).json;
    }
  }

  static Value tagged(const char* tag, const Value& x) {
    Value object;
    object.json = '{' + quoted(tag) + ':' + x.json + '}';
    return object;
  }

 private:
  template <class Items>
  static std::string list_of(const Items& items) {
    std::string json;
    for (const auto& item : items) json += ',' + Value(item).json;
    return '[' + json.erase(0, 1) + ']';
  }
};

// What the extension prints goes to the standard error.
inline FILE* const channel = [] {
  FILE* const own = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  return own;
}();

// What the last question about a dtype was asked of. If a check then fails, Python tries again with
// an argument of int64.
inline int last_typed = -1;

inline void send(const char* request, Site site, const Value& arguments) {
  std::fprintf(channel, "%s\n", Value{request, site, last_typed, arguments}.json.c_str());
  std::fflush(channel);
}

// Python raises an error, and ends this process.
[[noreturn]] inline void fail(const char* request, Site site, const Value& arguments) {
  send(request, site, arguments);
  std::_Exit(1);
}

inline std::string receive_word() {
  char word[64];
  if (std::scanf("%63s", word) != 1) std::_Exit(1);
  return word;
}

// How Python is to send a T.
template <class T>
Value kind_of() {
  if constexpr (requires { T::kKind; }) {
    return T::kKind;
  } else if constexpr (requires { kind_of_enum(T()); }) {
    return kind_of_enum(T());
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return {std::is_unsigned_v<T> ? "unsigned" : "signed", 8 * sizeof(T)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return "float";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return "str";
  } else if constexpr (kIsOptional<T>) {
    return {"optional", kind_of<typename T::value_type>()};
  } else if constexpr (requires(T x) { x.push_back(*x.begin()); }) {
    return {"list", kind_of<typename T::value_type>()};
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    return []<size_t... kIndex>(std::index_sequence<kIndex...>) -> Value {
      return {"tuple", kind_of<std::tuple_element_t<kIndex, T>>()...};
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return "unknown";
  }
}

template <class T>
T receive() {
  if constexpr (requires { T::received(); }) {
    return T::received();
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return T(std::strtoull(receive_word().c_str(), nullptr, 10));
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::strtod(receive_word().c_str(), nullptr);
  } else if constexpr (kIsOptional<T>) {
    return receive<bool>() ? T(receive<typename T::value_type>()) : T();
  } else if constexpr (requires(T x) { x.push_back(*x.begin()); }) {
    T items;
    for (int64_t left = receive<int64_t>(); left > 0; --left) {
      items.push_back(receive<typename T::value_type>());
    }
    return items;
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    return []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return T{receive<std::tuple_element_t<kIndex, T>>()...};
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    std::_Exit(1);  // Python refuses such a parameter first.
  }
}

template <class T>
T ask(const char* request, Site site, const Value& arguments) {
  send(request, site, arguments);
  return receive<T>();
}

}  // namespace jaxkern::extension
