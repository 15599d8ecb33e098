// Measures the most that THREADS threads can read and multiply, and prints it as JSON.
// The compiler's flags choose the instruction set: AVX-512 with VNNI, or AVX2.

#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512VNNI__
typedef __m512i vector;
#define PAIR_PRODUCTS "vpdpwssd %2, %2, %0"
#define BYTE_PRODUCTS "vpdpbusd %2, %2, %0"
#else
typedef __m256i vector;
#define PAIR_PRODUCTS "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0"
#define BYTE_PRODUCTS "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#endif
#define FLOAT_PRODUCTS "vfmadd231ps %2, %2, %0"

// Far more than any cache holds.
#define BYTES (1L << 30)
#define PREFETCH_BYTES 4096
// Enough independent sums to hide an instruction's latency.
#define SUMS 12
#define STEPS 10000000L
#define TRIALS 4
#define PATTERNS 6

// Multiply-adds per second, for instructions that do one for each `element_bytes` of a vector.
#define ARITHMETIC(name, instructions, element_bytes)                                            \
  static double name(void) {                                                                     \
    double start = omp_get_wtime();                                                              \
    _Pragma("omp parallel num_threads(THREADS)") {                                               \
      vector sums[SUMS] = {0}, factor = {0}, product;                                            \
      for (long step = 0; step < STEPS; step++) {                                                \
        _Pragma("GCC unroll 16") for (int sum = 0; sum < SUMS; sum++)                            \
            __asm__ volatile(instructions : "+x"(sums[sum]), "=&x"(product) : "x"(factor));      \
      }                                                                                          \
    }                                                                                            \
    return THREADS * STEPS * SUMS * (sizeof(vector) / element_bytes) / (omp_get_wtime() - start); \
  }

ARITHMETIC(floats, FLOAT_PRODUCTS, 4)
ARITHMETIC(pairs, PAIR_PRODUCTS, 2)
ARITHMETIC(bytes, BYTE_PRODUCTS, 1)

// Bytes per second, when each thread reads `streams` parts of its share side by side.
static double reading(const char *memory, int streams, int prefetches) {
  double start = omp_get_wtime();
#pragma omp parallel num_threads(THREADS)
  {
    // Not a power of two, or the streams would compete for the same sets of the cache.
    const long part = BYTES / THREADS / streams / 64 * 64 - 4160;
    const char *share = memory + BYTES / THREADS / 64 * 64 * omp_get_thread_num();
    vector sum = {0};
    for (const char *first = share; first < share + part; first += 64) {
      for (const char *line = first; line < first + streams * part; line += part) {
        if (prefetches) _mm_prefetch(line + PREFETCH_BYTES, _MM_HINT_T1);
        for (size_t at = 0; at < 64; at += sizeof(vector)) sum ^= *(const vector *)(line + at);
      }
    }
    __asm__ volatile("" : : "x"(sum));
  }
  return BYTES / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
  char *memory = aligned_alloc(2 << 20, BYTES);
  if (!memory) return perror("roofline"), 1;
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  double of_pattern[PATTERNS] = {0}, bandwidth = 0, f32 = 0, int16 = 0, int8 = 0;
  for (int trial = 0; trial < TRIALS; trial++) {
    // Processors differ in the pattern that they read fastest. Its mean counts, since a shared machine has bursts.
    for (int pattern = 0; pattern < PATTERNS; pattern++) {
      of_pattern[pattern] += reading(memory, 1 << pattern / 2, pattern % 2) / TRIALS;
      bandwidth = larger(bandwidth, of_pattern[pattern]);
    }
    f32 = larger(f32, floats());
    int16 = larger(int16, pairs());
    int8 = larger(int8, bytes());
  }
  printf("{\"bandwidth\": %.4g, \"f32\": %.4g, \"int16\": %.4g, \"int8\": %.4g}\n", bandwidth, f32, int16, int8);
}
