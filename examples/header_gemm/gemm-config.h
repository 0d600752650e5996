/* The block of C that gemm.c keeps in registers, and how deep it goes into A and B at a time. */
#ifndef GEMM_CONFIG_H
#define GEMM_CONFIG_H

#define TILE_M 1  /* rows */
#define TILE_N 8  /* columns */
#define TILE_K 64 /* depth */

#endif
