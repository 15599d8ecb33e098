// Quantised weights, dequantised in registers: weight = (code - zero point) * scale, or fp8(code) * scale.
//
// The layout is that of `Packing` in `ops/src/packing.rs`: [panel of 16 rows][group][line][row of the panel], in 32-bit
// words. A group's first line has the scales and zero points, and the others have its codes.
#pragma once
#include "fp8.cuh"
#include "weights.cuh"

constexpr u32 PANEL_ROWS = 16;

// A group's scale is an f32 whose lowest 8 bits are replaced by its zero point.
__device__ inline float scale_of(u32 scale_zero) { return __uint_as_float(scale_zero & ~0xffu); }

// For each format, `dequantize` turns the WORDS that hold eight weights into eight 16-bit floats.
struct Int4 {
  static constexpr u32 WORDS = 1;

  __device__ static uint4 dequantize(const u32 (&words)[WORDS], u32 scale_zero) {
    // ORing a code into the mantissa of 128 (bf16) or 1024 (f16) gives that number plus the code, with no conversion.
    constexpr u32 BASES = BF16 ? 0x43004300 : 0x64006400, ONES = BF16 ? 0x3f803f80 : 0x3c003c00;
    u32 less_zero = __byte_perm(scale_zero, BASES | 0x80008000, 0x5050);
    u32 scale = narrow_pair(scale_of(scale_zero), scale_of(scale_zero));
    auto pair = [&](u32 shift) {
      // `a & b | c` in one instruction. The compiler would use two, because an instruction takes only one constant.
      u32 codes;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(codes) : "r"(words[0] >> shift), "r"(BASES));
      return multiply_add_pairs(multiply_add_pairs(codes, ONES, less_zero), scale, 0);
    };
    return {pair(0), pair(4), pair(8), pair(12)};
  }
};

struct Int8 {
  static constexpr u32 WORDS = 2;

  __device__ static uint4 dequantize(const u32 (&words)[WORDS], u32 scale_zero) {
    // As for Int4, but in the mantissa of the f32 2^23, because that of a bf16 has only seven bits.
    auto count = [](u32 word, u32 byte) { return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)); };
    auto weight = [&](u32 word, u32 byte) { return (count(word, byte) - count(scale_zero, 0)) * scale_of(scale_zero); };
    auto pair = [&](u32 word, u32 byte) { return narrow_pair(weight(word, byte), weight(word, byte + 1)); };
    return {pair(words[0], 0), pair(words[0], 2), pair(words[1], 0), pair(words[1], 2)};
  }
};

struct Fp8 {
  static constexpr u32 WORDS = 2;

  __device__ static uint4 dequantize(const u32 (&words)[WORDS], u32 scale_zero) {
    auto pair = [&](u32 word, u32 order) { return widen_odd_bytes(__byte_perm(word, 0, order), scale_of(scale_zero)); };
    return {pair(words[0], 0x1100), pair(words[0], 0x3322), pair(words[1], 0x1100), pair(words[1], 0x3322)};
  }
};

// One 16-byte load holds the same word of four adjacent rows. This picks one of them.
__device__ inline u32 of_row(uint4 four, u32 row) {
  return row == 0 ? four.x : row == 1 ? four.y : row == 2 ? four.z : four.w;
}

template <typename Code>
struct PackedWeights : Weights {
  struct Fetched {
    uint4 scale_zeros, words[Code::WORDS];
  };

  // The four lanes of a quad read from one group, so they share its scales and zero points.
  struct Staged {
    uint4 scale_zeros[WARP / 4], words[Code::WORDS][WARP];
  };
  static constexpr u32 STAGES = MANY_STAGES;

  // The `uint4`s in a line.
  static constexpr u32 LINE = PANEL_ROWS / 4;
  struct Place {
    const uint4 *scale_zeros, *words;
  };

  // The last panel is padded with rows of zeros. A `row` past the end is clamped to the last four rows.
  __device__ Place at(u32 row, u32 column) const {
    row = min(row, (rows - 1) / 4 * 4);
    u32 group_lines = 1 + (Code::WORDS << (group_shift - 3)), group = column >> group_shift;
    const uint4* panel = (const uint4*)start + (u64)(row / PANEL_ROWS) * (depth >> group_shift) * group_lines * LINE;
    auto line = [&](u32 index) { return panel + index * LINE + row % PANEL_ROWS / 4; };
    return {line(group * group_lines), line(group + 1 + column / 8 * Code::WORDS)};
  }

  __device__ Fetched fetch(u32 row, u32 column) const {
    Place place = at(row, column);
    Fetched fetched{__ldg(place.scale_zeros)};
#pragma unroll
    for (u32 i = 0; i < Code::WORDS; i++) fetched.words[i] = load_once(place.words + i * LINE);
    return fetched;
  }

  // The depth is a multiple of 32, so unlike in `HalfWeights` no column is out of range.
  __device__ void stage(Staged& staged, u32 row, u32 column) const {
    Place place = at(row, column);
    u32 lane = threadIdx.x % WARP;
    if (lane % 4 == 0) cp_async(&staged.scale_zeros[lane / 4], place.scale_zeros, true);
#pragma unroll
    for (u32 i = 0; i < Code::WORDS; i++) cp_async(&staged.words[i][lane], place.words + i * LINE, true);
  }

  __device__ static Fetched read(const Staged& staged) {
    Fetched fetched{staged.scale_zeros[threadIdx.x % WARP / 4]};
#pragma unroll
    for (u32 i = 0; i < Code::WORDS; i++) fetched.words[i] = staged.words[i][threadIdx.x % WARP];
    return fetched;
  }

  __device__ static uint4 decode(const Fetched& fetched, u32 row) {
    u32 words[Code::WORDS];
#pragma unroll
    for (u32 i = 0; i < Code::WORDS; i++) words[i] = of_row(fetched.words[i], row);
    return Code::dequantize(words, of_row(fetched.scale_zeros, row));
  }
};

// A 16-bit model does not compile these kernels, which saves start-up time and GPU memory.
#if PACKED_WEIGHTS
#define FOR_EACH_PACKING(define) \
  define(int4, PackedWeights<Int4>) define(int8, PackedWeights<Int8>) define(fp8, PackedWeights<Fp8>)
#else
#define FOR_EACH_PACKING(define)
#endif
