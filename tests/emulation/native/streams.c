// Streams, events and graph capture. Every stream is always idle, and an event holds the host's time.
#include <pthread.h>
#include <time.h>

#include "emulation.h"

// A capture is also the graph that comes of it. Python keeps the work, under the capture's address.
typedef struct {
  pthread_t thread;
  enum cudaStreamCaptureMode mode;
  int device;
  bool is_open, is_invalid;
} Capture;

struct CUstream_st {
  Capture *capture;
};

struct CUevent_st {
  double ms;
  Capture *capture;
};

int (*emulation_replay)(uint64_t graph);
static Capture *_Atomic latest;  // Torch captures one graph at a time.
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static Capture *if_open(Capture *capture) { return capture && capture->is_open ? capture : NULL; }
static Capture *capture_of(cudaStream_t stream) { return stream > cudaStreamPerThread ? if_open(stream->capture) : NULL; }

static int invalidate(Capture *capture) {
  if (!capture) return cudaSuccess;
  capture->is_invalid = true;
  return cudaErrorStreamCaptureUnsupported;
}

uint64_t emulation_capture_of(cudaStream_t stream) { return (uint64_t)capture_of(stream); }

int capture_error(cudaStream_t stream) {
  Capture *capture = capture_of(stream);
  return capture && capture->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

// The rule for "potentially unsafe" calls, from the documentation of cudaThreadExchangeStreamCaptureMode.
int forbid_during_capture(void) {
  Capture *capture = if_open(latest);
  if (!capture || capture->mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return both_global || pthread_equal(capture->thread, pthread_self()) ? invalidate(capture) : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  TRY(require_context());
  *stream = calloc(1, sizeof **stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(require_context() ?: invalidate(capture_of(stream)) ?: forbid_during_capture());
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaDeviceSynchronize(void) {
  Capture *capture = if_open(latest);
  TRY(require_context() ?: invalidate(capture && capture->device == standin_device ? capture : NULL));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  TRY(require_context());
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  TRY(require_context() ?: capture_error(stream));
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = (struct CUevent_st){now.tv_sec * 1e3 + now.tv_nsec / 1e6, capture_of(stream)};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  TRY(flags ? unsupported("an external event") : cudaSuccess);
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(require_context() ?: invalidate(if_open(event->capture)) ? cudaErrorCapturedEvent : cudaSuccess);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  TRY(require_context() ?: start->capture || end->capture ? cudaErrorInvalidValue : cudaSuccess);
  *ms = end->ms - start->ms;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  TRY(require_context());
  if (if_open(event->capture) && stream > cudaStreamPerThread) stream->capture = event->capture;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  TRY(require_context() ?: stream > cudaStreamPerThread ? cudaSuccess : cudaErrorStreamCaptureUnsupported);
  TRY(if_open(latest) ? unsupported("two captures at once") : cudaSuccess);
  Capture *capture = malloc(sizeof *capture);  // Never freed, so that its address names one graph.
  *capture = (Capture){pthread_self(), mode, standin_device, .is_open = true};
  latest = stream->capture = capture;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  Capture *capture = capture_of(stream);
  TRY(capture ? cudaSuccess : cudaErrorIllegalState);
  capture->is_open = false;
  *graph = capture->is_invalid ? NULL : (cudaGraph_t)capture;
  TRY(capture->is_invalid ? cudaErrorStreamCaptureInvalidated : require_context());
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  TRY(require_context());
  *status = capture_error(stream) ? cudaStreamCaptureStatusInvalidated
            : capture_of(stream)  ? cudaStreamCaptureStatusActive
                                  : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus *)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = emulation_capture_of(stream);
  if (graph) *graph = (cudaGraph_t)capture_of(stream);
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// Torch counts the nodes only to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  TRY(nodes ? unsupported("a graph's nodes") : cudaSuccess);
  return *count = 1, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  return *executable = (cudaGraphExec_t)graph, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  TRY(queue_operation(stream) ?: invalidate(capture_of(stream)) ?: emulation_replay((uint64_t)executable));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaSuccess; }
