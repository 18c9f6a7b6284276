#include "xla/handler.h"

#include <algorithm>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace jaxkern {
namespace {

namespace ffi = xla::ffi;

DType to_dtype(ffi::DataType type) {
  switch (type) {
    case ffi::S32:
      return DType::kInt32;
    case ffi::F16:
      return DType::kFloat16;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F32:
      return DType::kFloat32;
    case ffi::F64:
      return DType::kFloat64;
    case ffi::PRED:
      return DType::kBool;
    case ffi::C64:
      return DType::kComplex64;
    default:
      return DType::kOther;
  }
}

// Pairs buffers with the space-separated names in the attribute `key`.
template <class BufferAt>
std::vector<Buffer> name_arrays(const ffi::Dictionary& attributes, const std::string& key,
                                size_t count, BufferAt buffer_at) {
  const auto listed = attributes.get<std::string_view>(key);
  if (listed.has_error()) throw std::invalid_argument("the attribute " + key + " is missing");
  std::string_view names = listed.value();
  if (static_cast<size_t>(std::ranges::count(names, ' ')) + !names.empty() != count) {
    throw std::invalid_argument("got " + std::to_string(count) + " " + key + " for the names '" +
                                std::string(names) + "'");
  }
  std::vector<Buffer> arrays;
  arrays.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    const ffi::AnyBuffer buffer = buffer_at(i);
    arrays.push_back({name,
                      to_dtype(buffer.element_type()),
                      buffer.untyped_data(),
                      {buffer.dimensions().begin(), buffer.dimensions().size()},
                      buffer.size_bytes()});
  }
  return arrays;
}

RawCall read_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  const ffi::Dictionary& attributes) {
  using Integers = ffi::Span<const int64_t>;
  RawCall call{name_arrays(attributes, "operands", operands.size(),
                           [&](size_t i) { return *operands.get<ffi::AnyBuffer>(i); }),
               name_arrays(attributes, "results", results.size(),
                           [&](size_t i) { return **results.get<ffi::AnyBuffer>(i); }),
               {}};
  for (const std::string_view name : attributes) {
    if (attributes.contains<bool>(name)) {
      call.attributes.emplace_back(name, *attributes.get<bool>(name));
    } else if (attributes.contains<int64_t>(name)) {
      call.attributes.emplace_back(name, *attributes.get<int64_t>(name));
    } else if (attributes.contains<double>(name)) {
      call.attributes.emplace_back(name, *attributes.get<double>(name));
    } else if (attributes.contains<std::string_view>(name)) {
      call.attributes.emplace_back(name, *attributes.get<std::string_view>(name));
    } else if (const auto found = attributes.get<Integers>(name); found.has_value()) {
      call.attributes.emplace_back(name, RawCall::Integers(found->begin(), found->size()));
    }
  }
  return call;
}

ffi::Error to_error(const char* target, const std::exception& error) {
  const bool is_misuse = dynamic_cast<const std::invalid_argument*>(&error);
  return {is_misuse ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          std::string(target) + ": " + error.what()};
}

template <class Handler>
BoundHandler to_function(std::unique_ptr<Handler> handler) {
  return [shared = std::shared_ptr<Handler>(std::move(handler))](XLA_FFI_CallFrame* frame) {
    return shared->Call(frame);
  };
}

std::map<std::string_view, CudaHandler>& capturable_handlers() {
  static auto& table = *new std::map<std::string_view, CudaHandler>;
  return table;
}

}  // namespace

std::vector<Target>& targets() {
  static std::vector<Target> table;
  return table;
}

BoundHandler bind_handler(const char* name, CpuHandler handler, Capture) {
  // Waiting for the pool would deadlock under shard_map, whose shards occupy its threads.
  auto start = [=](ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
    ffi::Promise promise;
    ffi::Future future(promise);
    auto finish = [name, promise](const std::exception* error) mutable {
      if (error) {
        promise.SetError(to_error(name, *error));
      } else {
        promise.SetAvailable();
      }
    };
    std::shared_ptr<JobRun> run;
    try {
      run = std::make_shared<JobRun>(handler(read_call(operands, results, attributes)), finish);
    } catch (const std::exception& error) {
      finish(&error);
      return future;
    }
    const int64_t workers = std::min(pool.num_threads(), run->useful_workers());
    for (int64_t i = 1; i < workers; ++i) pool.Schedule([run] { run->work(); });
    run->work();
    return future;
  };
  return to_function(
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(start));
}

BoundHandler bind_handler(const char* name, CudaHandler handler, Capture capture) {
  if (capture == Capture::kAllowed) capturable_handlers()[name] = handler;
  auto enqueue = [=](CUstream_st* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
    try {
      const auto run = [&] { handler(read_call(operands, results, attributes), stream); };
      if (in_profiler_range) {
        in_profiler_range(name, run);
      } else {
        run();
      }
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return to_error(name, error);
    }
  };
  auto binding = ffi::Ffi::Bind()
                     .Ctx<ffi::PlatformStream<CUstream_st*>>()
                     .RemainingArgs()
                     .RemainingRets()
                     .Attrs();
  return to_function(capture == Capture::kAllowed
                         ? std::move(binding).To(enqueue, {ffi::Traits::kCmdBufferCompatible})
                         : std::move(binding).To(enqueue));
}

const CudaHandler& capturable_handler(std::string_view name) {
  const auto found = capturable_handlers().find(name);
  if (found == capturable_handlers().end()) {
    throw std::invalid_argument("there is no handler " + std::string(name) + " to record");
  }
  return found->second;
}

}  // namespace jaxkern
