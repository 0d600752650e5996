// A libcuda.so.1 with two H100s that load real cubins, record launches, and compute nothing.
#include <elf.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MOST_BYTES = 4096 };

typedef struct {
  uint64_t binary, stream;
  int device, loaded_on, grid[3], threads, shared, attributes, size;
  unsigned char parameters[MOST_BYTES];
} Launch;

__thread int standin_device;  // As in CUDA, a new thread starts on device 0.
atomic_long standin_launches[DEVICES], standin_loads[DEVICES], standin_unloads;
Launch standin_last;
int standin_fatal_threads, standin_is_poisoned;  // A launch with that many threads makes an illegal access.
int standin_recording;  // Off for benchmarks, where a launch should cost next to nothing.

void standin_select(int device) { standin_device = device; }

enum { FRAME_SIZE = 0x11, PARAMETER = 0x17, REGISTER_COUNT = 0x2f };

// A cubin describes its kernel in .nv.info sections, as attributes that each have a format, a kind and a length.
static void read_attributes(Module *module, const uint8_t *at, const uint8_t *end) {
  while (at + 4 <= end) {
    uint16_t length = at[0] == 4 ? *(const uint16_t *)(at + 2) : 0;
    if (at[0] == 4 && at[1] == FRAME_SIZE) module->local_bytes = *(const uint32_t *)(at + 8);
    if (at[0] == 4 && at[1] == REGISTER_COUNT) module->registers = *(const uint32_t *)(at + 8);
    if (at[0] == 4 && at[1] == PARAMETER) {
      int ordinal = *(const uint16_t *)(at + 8);
      module->sizes[ordinal] = *(const uint32_t *)(at + 12) >> 18;
      if (ordinal >= module->count) module->count = ordinal + 1;
    }
    at += 4 + length;
  }
}

uint64_t standin_hash(const uint8_t *cubin) {
  uint64_t hash = 0;
  for (uint64_t i = 0; i < ((const Elf64_Ehdr *)cubin)->e_shoff; i++) hash = (hash ^ cubin[i]) * 0x100000001b3;
  return hash;
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
  const uint8_t *bytes = image;
  const Elf64_Ehdr *header = image;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(bytes + header->e_shoff);
  const char *names = (const char *)bytes + sections[header->e_shstrndx].sh_offset;
  Module *module = calloc(1, sizeof *module);
  module->hash = standin_hash(bytes);
  for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++)
    if (!strncmp(names + s->sh_name, ".nv.info", 8))
      read_attributes(module, bytes + s->sh_offset, bytes + s->sh_offset + s->sh_size);
  module->device = standin_device;
  standin_loads[standin_device]++;
  *handle = (CUmodule)module;
  return CUDA_SUCCESS;
}

REPLACEABLE CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (standin_is_poisoned) return CUDA_ERROR_ILLEGAL_ADDRESS;
  standin_is_poisoned = config->blockDimX == standin_fatal_threads;  // As on a GPU, a later call reports it.
  standin_launches[standin_device]++;
  if (!standin_recording) return CUDA_SUCCESS;
  const Module *module = (const Module *)function;
  Launch launch = {module->hash, (uint64_t)config->hStream, standin_device, module->device,
                   {config->gridDimX, config->gridDimY, config->gridDimZ},
                   config->blockDimX, config->sharedMemBytes, config->numAttrs};
  for (int i = 0; i < module->count; launch.size += module->sizes[i++])
    memcpy(launch.parameters + launch.size, parameters[i], module->sizes[i]);
  standin_last = launch;
  return CUDA_SUCCESS;
}

int standin_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: return CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    default: return UNKNOWN_ATTRIBUTE;
  }
}

REPLACEABLE CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = standin_attribute(attribute);
  return *value == UNKNOWN_ATTRIBUTE ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{(uint64_t)address, fill}};
  for (unsigned i = 0; i < rank; i++) map->opaque[2 + 2 * i] = shape[i], map->opaque[3 + 2 * i] = box[i];
  return CUDA_SUCCESS;
}

#define SUCCEEDS(call, ...) REPLACEABLE CUresult call { __VA_ARGS__; return CUDA_SUCCESS; }
SUCCEEDS(cuInit(unsigned flags))
SUCCEEDS(cuDriverGetVersion(int *version), *version = 13020)
SUCCEEDS(cuGetErrorString(CUresult error, const char **text),
         *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "stand-in error")
SUCCEEDS(cuDeviceGetCount(int *count), *count = DEVICES)
SUCCEEDS(cuDeviceGet(CUdevice *device, int ordinal), *device = ordinal)
SUCCEEDS(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)(device + 1L))
SUCCEEDS(cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)(standin_device + 1L))
SUCCEEDS(cuCtxSetCurrent(CUcontext context), standin_device = (long)context - 1)
SUCCEEDS(cuCtxGetDevice(CUdevice *device), *device = standin_device)
SUCCEEDS(cuCtxGetLimit(size_t *value, CUlimit limit), *value = 0)
SUCCEEDS(cuCtxSetLimit(CUlimit limit, size_t value))
SUCCEEDS(cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name), *function = (CUfunction)module)
SUCCEEDS(cuModuleUnload(CUmodule module), standin_unloads++)
SUCCEEDS(cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function),
         *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
                : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS              ? ((Module *)function)->registers
                : attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES      ? ((Module *)function)->local_bytes
                                                                       : 0)
SUCCEEDS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value))
SUCCEEDS(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config))
SUCCEEDS(cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer), *(CUdeviceptr *)out = pointer)
SUCCEEDS(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
