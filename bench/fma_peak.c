// Prints one core's peak of float32 multiply-adds: cc -O2 -march=native bench/fma_peak.c

#include <stdio.h>
#include <time.h>

#ifdef __AVX512F__
enum { LANES = 16 };
#elif defined __AVX2__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

// Enough independent sums to hide the latency of each.
enum { SUMS = 12, STEPS = 2000000, ROUNDS = 100 };

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(void) {
    volatile float unknown = 0.5f;
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        Vector half = (Vector){0} + unknown, sums[SUMS];
        for (int i = 0; i < SUMS; i++) sums[i] = half * (float)i;
        double start = seconds();
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
            for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * half + half;
        }
        for (int i = 0; i < SUMS; i++) unknown += 0 * sums[i][0];
        double rate = 2.0 * LANES * SUMS * STEPS / (seconds() - start) * 1e-9;
        if (rate > best) best = rate;
    }
    printf("%.0f GFLOP/s\n", best);
}
