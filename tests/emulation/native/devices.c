// Which devices a process sees, what they are, and its contexts on them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "emulation.h"

static pid_t started_in;
static int visible, cards[DEVICES];  // The card behind each ordinal.
static atomic_bool has_context[DEVICES];

// As in CUDA, the list ends at its first entry that is not a card's number.
static void read_visible_devices(void) {
  const char *at = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
  for (int card, length; visible < DEVICES && sscanf(at, "%d%n", &card, &length) == 1 && card >= 0 && card < DEVICES;) {
    cards[visible++] = card;
    at += length + (at[length] == ',');
  }
  started_in = getpid();
}

int start_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_visible_devices);
  if (started_in != getpid()) return cudaErrorInitializationError;  // CUDA does not survive a fork.
  return visible ? cudaSuccess : cudaErrorNoDevice;
}

static int check_ordinal(int device) {
  return start_driver() ?: device >= 0 && device < visible ? cudaSuccess : cudaErrorInvalidDevice;
}

static const char *exclusive_folder(void) { return getenv("EMULATED_CUDA_EXCLUSIVE"); }

// In exclusive-process mode a context holds a lock, which the kernel releases when the process ends.
static int claim(int card) {
  const char *folder = exclusive_folder();
  if (!folder) return cudaSuccess;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/card-%d.lock", folder, card);
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return unsupported("EMULATED_CUDA_EXCLUSIVE must name a folder that can be written to");
  if (!lockf(file, F_TLOCK, 0)) return cudaSuccess;
  close(file);
  return cudaErrorDevicesUnavailable;
}

static int make_context(int device) {
  int error = check_ordinal(device) ?: has_context[device] ? cudaSuccess : claim(cards[device]);
  if (!error) has_context[device] = true;
  return error;
}

int require_context(void) { return make_context(standin_device) ?: sticky_error; }

size_t device_memory(void) { return (size_t)atol(getenv("EMULATED_CUDA_MEMORY_MIB") ?: "8192") << 20; }

cudaError_t cudaGetDeviceCount(int *count) {
  TRY(start_driver());
  *count = visible;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  TRY(start_driver());
  *device = standin_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  TRY(make_context(device));  // As it does since CUDA 12.
  standin_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  TRY(check_ordinal(device));
  *properties = (struct cudaDeviceProp){
      .name = "Emulated H100",  // No time, cache entry or tuned file from here can pass for a real card's.
      .uuid = {{1 + cards[device]}},
      .major = 9,
      .multiProcessorCount = 132,
      .totalGlobalMem = device_memory(),
      .l2CacheSize = 1 << 20,  // Small, since the host pays for every flush.
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT_MAX, 65535, 65535},
      .regsPerBlock = 64 << 10,
      .regsPerMultiprocessor = 64 << 10,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 227 << 10,
      .sharedMemPerMultiprocessor = 228 << 10,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  TRY(check_ordinal(device));
  return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);  // Numbered alike.
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

static CUresult missing_function(void) { return unsupported("a function of the driver"); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void *)missing_function;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned flags) { return start_driver(); }
CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  if (!started_in) return CUDA_ERROR_NOT_INITIALIZED;  // Unlike the runtime, the driver does not start by itself.
  TRY(check_ordinal(device));
  bool is_exclusive = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE && exclusive_folder();
  *value = is_exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : standin_attribute(attribute);
  TRY(*value == UNKNOWN_ATTRIBUTE ? unsupported("this attribute of a device") : cudaSuccess);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(device + 1L);
  return make_context(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  TRY(check_ordinal(device));
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = has_context[standin_device] ? (CUcontext)(standin_device + 1L) : NULL;
  return CUDA_SUCCESS;
}

// NVRTC, which builds some of torch's operators, calls this without checking that it exists.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
