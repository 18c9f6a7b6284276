// Records the step's handlers into the body of a WHILE node, and launches that graph once.
#include <memory>
#include <numeric>

#include "cuda/launch.cuh"
#include "ops/solve/fixed_point/kernels.cuh"
#include "ops/solve/fixed_point/plan.h"

namespace jaxkern::solve {
namespace {

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct UniqueHandle {
  Handle handle = nullptr;

  ~UniqueHandle() {
    if (handle) kDestroy(handle);  // What is still running is freed when it ends.
  }
};

// Calls record(stream, condition) for the body, which runs at least once.
template <class Record>
void launch_while(cudaStream_t stream, Record record) {
  UniqueHandle<cudaGraph_t, cudaGraphDestroy> graph;
  check_cuda(cudaGraphCreate(&graph.handle, 0));
  cudaGraphNodeParams loop = {cudaGraphNodeTypeConditional};
  check_cuda(cudaGraphConditionalHandleCreate(&loop.conditional.handle, graph.handle, 1,
                                              cudaGraphCondAssignDefault));
  loop.conditional.type = cudaGraphCondTypeWhile;
  loop.conditional.size = 1;
  cudaGraphNode_t node;
#if CUDART_VERSION >= 13000
  check_cuda(cudaGraphAddNode(&node, graph.handle, nullptr, nullptr, 0, &loop));
#else
  check_cuda(cudaGraphAddNode(&node, graph.handle, nullptr, 0, &loop));
#endif

  UniqueHandle<cudaStream_t, cudaStreamDestroy> recorder;
  check_cuda(cudaStreamCreateWithFlags(&recorder.handle, cudaStreamNonBlocking));
  cudaGraph_t body = loop.conditional.phGraph_out[0];
  check_cuda(cudaStreamBeginCaptureToGraph(recorder.handle, body, nullptr, nullptr, 0,
                                           cudaStreamCaptureModeRelaxed));
  try {
    record(recorder.handle, loop.conditional.handle);
  } catch (...) {
    cudaStreamEndCapture(recorder.handle, &body);
    throw;
  }
  check_cuda(cudaStreamEndCapture(recorder.handle, &body));

  UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy> ready;
  check_cuda(cudaGraphInstantiate(&ready.handle, graph.handle, 0));
  check_cuda(cudaGraphLaunch(ready.handle, stream));
}

void copy(const Buffer& from, const Buffer& to, cudaStream_t stream) {
  if (to.bytes) {
    check_cuda(cudaMemcpyAsync(to.data, from.data, to.bytes, cudaMemcpyDeviceToDevice, stream));
  }
}

void commit(const Buffer& state, const Buffer& next, const Buffer& anchor, int64_t items,
            Progress* progress, StoppingRule rule, int leaf, int step, int unroll,
            cudaStream_t stream) {
  const bool may_end_window = (step + 1) % std::gcd(unroll, kWindowSteps) == 0;
  dispatch_float(state.dtype, [&]<class T>() {
    const int64_t size = state.bytes / sizeof(T) / items;
    const unsigned threads = std::clamp<int64_t>(
        ceil_div(size, kCommitElements * kWarpSize) * kWarpSize, kWarpSize, kCommitThreads);
    const int64_t blocks = std::max<int64_t>(ceil_div(size, threads * kCommitElements), 1);
    launch(
        may_end_window ? fixed_point_commit_kernel<T, true> : fixed_point_commit_kernel<T, false>,
        {items * blocks, threads}, stream, static_cast<T*>(state.data),
        static_cast<const T*>(next.data), static_cast<T*>(anchor.data), size, blocks, progress,
        rule, leaf, step);
  });
}

// The first results are the residuals, steps, convergence and scratch, each for every item.
// "leaves" lists four arrays for each leaf of the state: its initial, current and next value, and
// that at the start of the window.
void iterate(const RawCall& call, cudaStream_t stream) {
  const Plan plan(call);
  const auto leaves = call.attribute<RawCall::Integers>("leaves");
  const int64_t max_steps = call.attribute<int64_t>("max_steps");
  const int64_t unroll = call.attribute<int64_t>("unroll");
  if (call.results.size() < 4 || leaves.empty() || leaves.size() % 4 || max_steps < 1 ||
      max_steps > INT32_MAX || unroll < 1 || unroll > kMaxUnroll) {
    throw Plan::malformed();
  }
  const StoppingRule rule = {call.attribute<double>("tol"), int(max_steps), int(leaves.size() / 4)};
  const Buffer &residuals = call.results[0], &scratch = call.results[3];
  const int64_t items = call.results[1].bytes / sizeof(int32_t);
  if (items == 0 || call.results[2].bytes != call.results[1].bytes ||
      scratch.bytes < items * rule.leaves * sizeof(Progress)) {
    throw Plan::malformed();
  }
  Progress* const progress = static_cast<Progress*>(scratch.data);
  check_cuda(cudaMemsetAsync(progress, 0, scratch.bytes, stream));
  for (size_t i = 0; i < leaves.size(); i += 4) {
    const size_t bytes = plan.result(leaves[i + 1]).bytes;
    if (plan.array(leaves[i]).bytes != bytes || plan.array(leaves[i + 2]).bytes != bytes ||
        plan.result(leaves[i + 3]).bytes != bytes) {
      throw Plan::malformed();
    }
    copy(plan.array(leaves[i]), plan.result(leaves[i + 1]), stream);
    copy(plan.array(leaves[i]), plan.result(leaves[i + 3]), stream);
  }

  launch_while(stream, [&](cudaStream_t body, cudaGraphConditionalHandle condition) {
    for (int step_index = 0; step_index < unroll; ++step_index) {
      for (const Plan::Step& step : plan.steps) {
        for (const auto& [from, to] : step.copies) copy(from, to, body);
        if (step.handler) (*step.handler)(step.call, body);
      }
      for (size_t i = 0; i < leaves.size(); i += 4) {
        commit(plan.result(leaves[i + 1]), plan.array(leaves[i + 2]), plan.result(leaves[i + 3]),
               items, progress, rule, i / 4, step_index, unroll, body);
      }
    }
    dispatch<float, double>(residuals.dtype, [&]<class A>() {
      if (residuals.bytes != items * sizeof(A)) throw Plan::malformed();
      const Results<A> results = {static_cast<A*>(residuals.data),
                                  static_cast<int32_t*>(call.results[1].data),
                                  static_cast<int32_t*>(call.results[2].data)};
      const unsigned threads =
          std::min<int64_t>(ceil_div(items * kMaxUnroll, kWarpSize), kWarpSize) * kWarpSize;
      launch(fixed_point_condition_kernel<A>, {1, threads}, body, progress, items, rule, unroll,
             results, condition);
    });
  });
}

const Registration<iterate> kValue("jaxkern_fixed_point_fwd", no_workspace, Capture::kRefused);

}  // namespace
}  // namespace jaxkern::solve
