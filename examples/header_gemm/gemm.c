/* C = A * B. `./gemm` prints its speed, and `./gemm check` compares it with a plain loop. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "gemm-config.h"

enum { N = 256, RUNS = 9 };

static float a[N][N], b[N][N], c[N][N];

static void add_tile(int row, int column, int depth) {
    float sum[TILE_M][TILE_N] = {{0}};
    for (int k = depth; k < depth + TILE_K; k++)
        for (int i = 0; i < TILE_M; i++)
            for (int j = 0; j < TILE_N; j++)
                sum[i][j] += a[row + i][k] * b[k][column + j];
    for (int i = 0; i < TILE_M; i++)
        for (int j = 0; j < TILE_N; j++)
            c[row + i][column + j] += sum[i][j];
}

/* Like many real kernels, it skips the edges when a tile does not divide N. */
static void gemm(void) {
    memset(c, 0, sizeof c);
    for (int depth = 0; depth + TILE_K <= N; depth += TILE_K)
        for (int row = 0; row + TILE_M <= N; row += TILE_M)
            for (int column = 0; column + TILE_N <= N; column += TILE_N)
                add_tile(row, column, depth);
}

static int check(void) {
    gemm();
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            float expected = 0; /* Small whole numbers, so the sum is exact in any order. */
            for (int k = 0; k < N; k++)
                expected += a[i][k] * b[k][j];
            if (c[i][j] != expected) {
                printf("c[%d][%d] is %g, and should be %g\n", i, j, c[i][j], expected);
                return 1;
            }
        }
    return 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            a[i][j] = 1 + (i + 3 * j) % 7;
            b[i][j] = 1 + (2 * i + j) % 5;
        }
    if (argc > 1 && strcmp(argv[1], "check") == 0)
        return check();

    double shortest = 1e9;
    for (int run = 0; run < RUNS; run++) {
        double start = now();
        gemm();
        double seconds = now() - start;
        shortest = seconds < shortest ? seconds : shortest;
    }
    printf("%.2f GFLOP/s\n", 2.0 * N * N * N / shortest * 1e-9);
    return 0;
}
