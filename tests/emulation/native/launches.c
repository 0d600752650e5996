// Kernel launches, copies and fills. Those of a dry run are counted and dropped; Triton's go to Python.
#include <stdio.h>

#include "emulation.h"

// In a dry run, one of torch's own CUDA operators checks its arguments and allocates, and moves no data.
// driver.py has the same definitions.
typedef struct {
  enum { NOT_DRY, DRY_RUN, DRY_COPY } kind;  // Only a copy may read the device and go on.
  enum { NOT_STOPPED, STOPPED_AT_LIBRARY, STOPPED_AT_READ } stopped;
  long operations;
} DryRun;

int (*emulation_launch)(uint64_t binary, int device, CUstream stream, const unsigned *grid, int count, const int *sizes,
                        void **parameters);
atomic_long emulation_operations;
static __thread DryRun dry_run;

DryRun *emulation_dry_run(void) { return &dry_run; }

// An operator cannot go on once it needs a library, or values that its dropped kernels would have written.
static int stop_dry_run(int reason) {
  emulation_operations++;
  dry_run.stopped = reason;
  return unsupported("the rest of this operator");
}

int queue_operation(cudaStream_t stream) {
  int error = require_context() ?: capture_error(stream);
  if (!error) emulation_operations++, dry_run.operations++;
  return error;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  TRY(queue_operation(stream));
  TRY(dry_run.kind ? cudaSuccess : unsupported("a CUDA C++ kernel outside an ATen operator"));
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

// What nvcc makes of `kernel<<<...>>>(...)`.
cudaError_t __cudaGetKernel(const void **handle, const void *kernel) { return *handle = kernel, cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                               cudaStream_t stream) __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  return *blocks = 2, cudaSuccess;
}

static int queue_transfer(cudaStream_t stream) {
  bool is_lost = !dry_run.kind && emulation_capture_of(stream);
  return queue_operation(stream) ?: is_lost ? unsupported("capturing a copy outside an ATen operator") : cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost && dry_run.kind == DRY_RUN) return reported(stop_dry_run(STOPPED_AT_READ));
  // Torch would wait for this copy, which a capture forbids.
  if (kind == cudaMemcpyDeviceToHost && !dry_run.kind) TRY(cudaStreamSynchronize(stream));
  TRY(queue_transfer(stream));
  if (!dry_run.kind) memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  TRY(forbid_during_capture());
  return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  TRY(queue_transfer(stream));
  if (!dry_run.kind) memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }

// Each of NVIDIA's libraries starts by making a handle, and 1 is a failure in all of them.
#define STOPS_DRY_RUN(name) \
  int name(void *handle) { return stop_dry_run(STOPPED_AT_LIBRARY), 1; }
STOPS_DRY_RUN(cublasCreate_v2)
STOPS_DRY_RUN(cublasLtCreate)
STOPS_DRY_RUN(cudnnCreate)
STOPS_DRY_RUN(cufftCreate)
STOPS_DRY_RUN(cusolverDnCreate)
STOPS_DRY_RUN(cusparseCreate)

static size_t stack_bytes[DEVICES] = {1024, 1024};  // Of each thread. A launch grows it, and nothing but a call shrinks it.

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  *value = limit == CU_LIMIT_STACK_SIZE ? stack_bytes[standin_device] : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  if (limit == CU_LIMIT_STACK_SIZE) stack_bytes[standin_device] = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  const Module *module = (const Module *)function;
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ,  // Then the block.
                           config->blockDimX, config->blockDimY, config->blockDimZ};
  if (module->device != standin_device) return CUDA_ERROR_INVALID_HANDLE;
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535) return CUDA_ERROR_INVALID_VALUE;
  int error = queue_operation(config->hStream);
  if (error || dry_run.kind) return error;
  if (module->local_bytes > stack_bytes[standin_device]) stack_bytes[standin_device] = module->local_bytes;
  if (!emulation_launch) return unsupported("a kernel that Triton did not compile");
  return emulation_launch(module->hash, module->device, config->hStream, grid, module->count, module->sizes, parameters);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra) {
  const CUlaunchConfig config = {x, y, z, block_x, block_y, block_z, shared, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

// Inductor's launcher loads from a file.
CUresult cuModuleLoad(CUmodule *module, const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  fseek(file, 0, SEEK_END);
  long size = ftell(file);
  rewind(file);
  void *image = malloc(size);
  CUresult result = fread(image, size, 1, file) ? cuModuleLoadData(module, image) : CUDA_ERROR_INVALID_IMAGE;
  free(image);
  fclose(file);
  return result;
}
