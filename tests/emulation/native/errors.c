// The last error of each thread, the sticky error of the process, and their texts.
#include <stdio.h>

#include "emulation.h"

atomic_int sticky_error;
static __thread int last_error;
static __thread char unsupported_text[2048] = "operation not supported";

int reported(int error) { return last_error = error; }

int unsupported(const char *reason) {
  snprintf(unsupported_text, sizeof unsupported_text, "not emulated: %s", reason);
  return cudaErrorNotSupported;
}

void emulation_set_sticky_error(int error) { sticky_error = error; }

cudaError_t cudaPeekAtLastError(void) { return sticky_error ? sticky_error : last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorNotSupported: return unsupported_text;
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    default: return "unrecognized error code";
  }
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}
