// Device and pinned memory, which are both mappings of the host's, and who may touch them.
#include <pthread.h>
#include <sys/mman.h>

#include "emulation.h"

typedef struct Allocation {
  char *start;
  size_t size;
  int owner;  // A device, or PINNED.
  struct Allocation *next;
} Allocation;

enum { PINNED = -1, UNKNOWN = -2, MOST_SCRAMBLED = 2 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *allocations;
static atomic_size_t used[DEVICES];

static int allocate(void **address, size_t size, int owner) {
  if (!size) return *address = NULL, cudaSuccess;
  if (owner != PINNED && used[owner] + size > device_memory()) return cudaErrorMemoryAllocation;
  char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  memset(start, 0xff, size < MOST_SCRAMBLED ? size : MOST_SCRAMBLED);  // NaN, so that nothing relies on zeros.
  if (owner != PINNED) used[owner] += size;
  Allocation *allocation = malloc(sizeof *allocation);
  pthread_mutex_lock(&lock);
  *allocation = (Allocation){start, size, owner, allocations};
  allocations = allocation;
  pthread_mutex_unlock(&lock);
  *address = start;
  return cudaSuccess;
}

static int release(void *address) {
  pthread_mutex_lock(&lock);
  Allocation **link = &allocations;
  while (*link && (*link)->start != address) link = &(*link)->next;
  Allocation *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&lock);
  if (!found) return address ? cudaErrorInvalidValue : cudaSuccess;
  if (found->owner != PINNED) used[found->owner] -= found->size;
  munmap(found->start, found->size);
  free(found);
  return cudaSuccess;
}

static bool holds(const Allocation *allocation, const char *address) {
  return address >= allocation->start && address < allocation->start + allocation->size;
}

static Allocation allocation_at(const void *address) {
  pthread_mutex_lock(&lock);
  const Allocation *at = allocations;
  while (at && !holds(at, address)) at = at->next;
  Allocation found = at ? *at : (Allocation){.owner = UNKNOWN};
  pthread_mutex_unlock(&lock);
  return found;
}

static int owner_of(const void *address) { return allocation_at(address).owner; }

// Whether a kernel on this device may touch all these addresses. The devices have no peer access.
bool emulation_can_access(int device, const char *const *addresses, size_t count) {
  Allocation latest = {0};
  for (size_t i = 0; i < count; i++) {
    if (!holds(&latest, addresses[i])) latest = allocation_at(addresses[i]);
    if (latest.owner != device && latest.owner != PINNED) return false;
  }
  return true;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  TRY(require_context() ?: forbid_during_capture() ?: allocate(address, size, standin_device));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  TRY(require_context() ?: forbid_during_capture() ?: allocate(address, size, PINNED));
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  TRY(require_context() ?: forbid_during_capture() ?: release(address));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  TRY(require_context());
  *total = device_memory();
  *available = *total > used[standin_device] ? *total - used[standin_device] : 0;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  TRY(start_driver());
  int owner = owner_of(address);
  *attributes = (struct cudaPointerAttributes){
      .type = owner == UNKNOWN ? cudaMemoryTypeUnregistered : owner == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
      .device = owner == PINNED ? standin_device : owner,
      .devicePointer = owner == UNKNOWN ? NULL : (void *)address,
  };
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unsupported("this attribute of a pointer");
  *(CUdeviceptr *)value = address;
  return owner_of((void *)address) == UNKNOWN ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
