// What the stand-in driver shares with the emulation in tests/emulation, which is linked with it.
#pragma once
#include <stdint.h>

#include "cuda.h"

#define REPLACEABLE __attribute__((weak))  // The emulation's definition wins, where it has one.

enum { DEVICES = 2, MOST_PARAMETERS = 128, UNKNOWN_ATTRIBUTE = -1 };

typedef struct {
  uint64_t hash;
  int device, registers, local_bytes, count, sizes[MOST_PARAMETERS];
} Module;

extern __thread int standin_device;
int standin_attribute(CUdevice_attribute attribute);
