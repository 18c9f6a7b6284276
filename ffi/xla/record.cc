#include "xla/record.h"

#include <set>
#include <utility>

#include "runtime/device.h"
#include "xla/ffi/api/c_api.h"

namespace jaxkern {
namespace {

// What jaxlib 0.11.2 declares in record_c_api.h. The build has the headers of an older release.
constexpr int kRecordStage = 4;
constexpr int64_t kRecordExtension = 128;

struct LaunchDims {
  int32_t grid[3], block[3], cluster[3];
};

struct Argument {
  const void* address;
  int64_t bytes;
  int type = 1;  // It is passed by value.
};

struct Arguments {
  const Argument* arguments;
  int64_t count;
};

struct RecordApi {
  XLA_FFI_Error* (*create_launch)(void* context, const char* symbol, const void* binary,
                                  int64_t bytes, int is_cubin, LaunchDims, uint32_t shared_bytes,
                                  int32_t is_dependent, const Arguments*, const void* const* after,
                                  uint32_t after_count, const void** command);
  XLA_FFI_Error* (*update_launch)(void* context, const void* command, const Arguments*);
};

struct RecordFrame {
  void* context;
  const RecordApi* api;
  int is_update;
  const void** commands;
  int64_t* count;
  int64_t capacity;
};

struct RecordExtension {
  size_t size;
  int64_t type;
  int32_t version[2];
  const void* next;
  RecordFrame* frame;
};

struct ExtensionQuery {
  size_t size = sizeof(ExtensionQuery);
  void* unused = nullptr;
  void* context;
  int64_t type = kRecordExtension;
  const RecordExtension* found = nullptr;
};

// XLA knows a loaded module by the address of its binary, so each binary needs one for good.
const std::string& kept(std::string_view text) {
  static std::mutex mutex;
  static auto& texts = *new std::set<std::string, std::less<>>;
  const std::lock_guard lock(mutex);
  const auto found = texts.find(text);
  return found != texts.end() ? *found : *texts.emplace(text).first;
}

class GraphRecorder final : public Recorder {
 public:
  explicit GraphRecorder(const RecordFrame& frame) : frame_(frame) { current = this; }
  ~GraphRecorder() { current = nullptr; }

  void launch(const Binary& binary, LaunchShape shape, const void* parameters,
              size_t bytes) override {
    if (error) return;
    if (launches_ == frame_.capacity) throw std::logic_error("too many launches to record");
    const Argument argument = {parameters, int64_t(bytes)};
    const Arguments arguments = {&argument, 1};
    const void** const command = frame_.commands + launches_++;
    if (frame_.is_update) {
      error = frame_.api->update_launch(frame_.context, *command, &arguments);
      return;
    }
    const bool is_cubin = binary.ptx.empty(), has_cluster = shape.cluster > 1;
    const std::string& code = kept(is_cubin ? binary.image : binary.ptx);
    const LaunchDims dims = {{int(shape.blocks), 1, 1},
                             {int(shape.threads), 1, 1},
                             {has_cluster ? int(shape.cluster) : 0, has_cluster, has_cluster}};
    const bool follows = launches_ > 1;
    error = frame_.api->create_launch(
        frame_.context, kept(binary.symbol).c_str(), code.c_str(), code.size(), is_cubin, dims,
        shape.shared_bytes, shape.is_dependent, &arguments, command - follows, follows, command);
    if (!error) *frame_.count = launches_;
  }

  XLA_FFI_Error* error = nullptr;

 private:
  const RecordFrame& frame_;
  int64_t launches_ = 0;
};

}  // namespace

XLA_FFI_Error* record(const std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)>& handler,
                      XLA_FFI_CallFrame* frame) {
  if (int(frame->stage) != kRecordStage) return handler(frame);
  // In XLA's table of functions, the one that finds extensions follows the last of older releases.
  using Find = XLA_FFI_Error* (*)(ExtensionQuery*);
  const Find find = reinterpret_cast<const Find*>(&frame->api->XLA_FFI_DeviceOrdinal_Get)[1];
  ExtensionQuery query = {.context = frame->ctx};
  if (XLA_FFI_Error* const error = find(&query)) return error;

  GraphRecorder recorder(*query.found->frame);
  const auto stage = std::exchange(frame->stage, XLA_FFI_ExecutionStage_EXECUTE);
  XLA_FFI_Error* const error = handler(frame);
  frame->stage = stage;
  return error ? error : recorder.error;
}

}  // namespace jaxkern
