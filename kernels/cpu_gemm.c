// C = A B for contiguous row-major float32 matrices, on one thread.
//
// The compiler is given the config: a register tile of MR rows by NV vectors, and panels of B of KC by NC.
// A panel is packed so that it streams from L2, while MR rows of A stay in L1 and the tile stays in registers.
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define NR (NV * LANES)
#define PANEL ((NC + NR - 1) / NR * NR)
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Strips of NR columns, each contiguous, with zeros past the edge.
static void pack(float *restrict packed, const float *restrict b, long n, long depth, long width) {
  for (long k = 0; k < depth; k++) {
    long j = 0;
    for (; j + NR <= width; j += NR) memcpy(packed + j * depth + k * NR, b + k * n + j, 4 * NR);
    if (j < width) {
      memset(packed + j * depth + k * NR, 0, 4 * NR);
      memcpy(packed + j * depth + k * NR, b + k * n + j, 4 * (width - j));
    }
  }
}

static inline __attribute__((always_inline)) void tile(
    const float *const *rows, const float *strip, long depth, float *c, long stride, int add) {
  vector sum[MR][NV];
  UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int v = 0; v < NV; v++) {
    sum[i][v] = (vector){0};
    __builtin_prefetch(c + i * stride + v * LANES, 1);
  }
  _Pragma("GCC unroll 4") for (long k = 0; k < depth; k++) {
    const vector *b = (const vector *)(strip + k * NR);
    UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int v = 0; v < NV; v++) sum[i][v] += rows[i][k] * b[v];
  }
  UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int v = 0; v < NV; v++) {
    vector *out = (vector *)(c + i * stride) + v;
    if (add) sum[i][v] += *out;
    *out = sum[i][v];
  }
}

// A tile that overhangs C is computed whole, into a buffer, and the part inside is copied out.
static void edge(const float *const *rows, const float *strip, long depth, float *c, long n, int add,
                 long height, long width) {
  float whole[MR * NR];
  tile(rows, strip, depth, whole, NR, 0);
  for (long i = 0; i < height; i++)
    for (long j = 0; j < width; j++) c[i * n + j] = whole[i * NR + j] + (add ? c[i * n + j] : 0);
}

// Returns 0, or 1 if there was no memory for the panel.
int gemm(const float *a, const float *b, float *c, long m, long n, long k) {
  float *packed = aligned_alloc(64, (4L * KC * PANEL + 63) / 64 * 64);
  if (!packed) return 1;
  if (!k) memset(c, 0, 4 * m * n);
  for (long left = 0; left < n; left += PANEL)
    for (long start = 0; start < k; start += KC) {
      long width = MIN(PANEL, n - left), depth = MIN(KC, k - start);
      pack(packed, b + start * n + left, n, depth, width);
      for (long top = 0; top < m; top += MR) {
        const float *rows[MR];
        for (int i = 0; i < MR; i++) rows[i] = a + MIN(top + i, m - 1) * k + start;
        for (long j = 0; j < width; j += NR) {
          float *out = c + top * n + left + j;
          if (top + MR <= m && j + NR <= width) tile(rows, packed + j * depth, depth, out, n, start > 0);
          else edge(rows, packed + j * depth, depth, out, n, start > 0, MIN(MR, m - top), MIN(NR, width - j));
        }
      }
    }
  free(packed);
  return 0;
}
