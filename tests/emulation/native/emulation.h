// A CUDA runtime and driver with two devices in host memory. Work is done as it is queued, by Python callbacks.
// Preloaded, these functions hide libcudart's. One that is missing here reaches libcudart, which fails to start.
#pragma once
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

// Both APIs give the same numbers to the errors used here, so the helpers return int.
#define TRY(call)                      \
  do {                                 \
    int error = (call);                \
    if (error) return reported(error); \
  } while (0)

// errors.c
int reported(int error);
int unsupported(const char *reason);
extern atomic_int sticky_error;

// devices.c
int start_driver(void);
int require_context(void);
size_t device_memory(void);

// streams.c
int capture_error(cudaStream_t stream);
int forbid_during_capture(void);
uint64_t emulation_capture_of(cudaStream_t stream);

// launches.c
int queue_operation(cudaStream_t stream);
