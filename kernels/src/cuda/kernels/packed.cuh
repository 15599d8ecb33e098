// Quantised weights, dequantised in registers: weight = (code - zero point) * scale, or a small float times a scale.
//
// The layout is that of `Packing` in `ops/src/packing.rs`: panels of 16 rows, each a sequence of 64-byte lines. A line
// of codes has a 32-bit word of each row, and a line of scales comes before the codes that it covers.
#pragma once
#include "fp8.cuh"
#include "weights.cuh"

constexpr u32 PANEL_ROWS = 16;
// The `uint4`s in a line.
constexpr u32 LINE = PANEL_ROWS / 4;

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

// The encodings with a scale and a zero point for each group.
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

  __device__ bool starts_group(u32 column) const { return (column & (1u << group_shift) - 1) < 32; }

  __device__ void fetch_next(Fetched& fetched, u32 row, u32 column) const {
    Place place = at(row, column);
    if (starts_group(column)) fetched.scale_zeros = __ldg(place.scale_zeros);
#pragma unroll
    for (u32 i = 0; i < Code::WORDS; i++) fetched.words[i] = load_once(place.words + i * LINE);
  }

  __device__ Fetched joined(const Fetched& previous, Fetched fetched, u32 column) const {
    if (!starts_group(column)) fetched.scale_zeros = previous.scale_zeros;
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

// Eight E2M1 codes times `scale`. As with FP8, a code's bits are shifted into a 16-bit float and rebiased.
__device__ inline uint4 widen_fp4(u32 word, float scale) {
  // 2^126 or 2^14. Times the scale it could overflow, so it takes a product of its own.
  constexpr u32 REBIAS = BF16 ? 0x7e807e80 : 0x74007400;
  u32 scales = narrow_pair(scale, scale);
  auto pair = [&](u32 shift) {
    u32 bits = word << shift & 0x80008000 | (word << shift & 0x70007000) >> (BF16 ? 6 : 3);
    return multiply_add_pairs(multiply_add_pairs(bits, REBIAS, 0), scales, 0);
  };
  return {pair(12), pair(8), pair(4), pair(0)};
}

// For each encoding with blocks, `Scales` holds the scales of four adjacent rows, and `row` picks one of them.
struct SymmetricInt4 {
  static constexpr u32 BLOCK = 32, GLOBAL_LINES = 0;
  using Scales = uint2;

  __device__ static uint4 dequantize(u32 word, Scales scales, float, u32 row) {
    // The bf16 scale, above a zero point of 8.
    return Int4::dequantize({word}, __byte_perm(row < 2 ? scales.x : scales.y, 8, row % 2 ? 0x3254 : 0x1054));
  }
};

struct Nvfp4 {
  static constexpr u32 BLOCK = 16, GLOBAL_LINES = 1;
  using Scales = u32;

  // No scale is negative.
  __device__ static uint4 dequantize(u32 word, Scales scales, float global_scale, u32 row) {
    return widen_fp4(word, __uint_as_float(__byte_perm(scales, 0, 0x4440 + row) << 20) * (global_scale * F32_REBIAS));
  }
};

struct Mxfp4 {
  static constexpr u32 BLOCK = 32, GLOBAL_LINES = 0;
  using Scales = u32;

  __device__ static uint4 dequantize(u32 word, Scales scales, float, u32 row) {
    return widen_fp4(word, __uint_as_float(__byte_perm(scales, 0, 0x4440 + row) << 23));
  }
};

// The 4-bit encodings with a scale of one or two bytes for each block. A line of scales is [block][row], so a thread
// loads those of its four rows, and no others.
template <typename Code>
struct BlockWeights : Weights {
  using Scales = typename Code::Scales;
  // The `uint4`s with a panel's scales for one block and for 32 columns, and the columns that a line of them covers.
  static constexpr u32 OF_BLOCK = sizeof(Scales) / 4, OF_PIECE = 32 / Code::BLOCK * OF_BLOCK;
  static constexpr u32 SPAN = LINE / OF_BLOCK * Code::BLOCK;

  struct Fetched {
    uint4 words;
    Scales scales;
    float global_scale;
  };

  // Each half of a warp has one panel. Its global scale follows the others.
  struct Staged {
    uint4 words[WARP], scales[2][OF_PIECE + Code::GLOBAL_LINES];
  };
  static constexpr u32 STAGES = MANY_STAGES;

  struct Place {
    const uint4 *panel, *scales, *words;
  };

  // As in `PackedWeights`, a `row` past the end is clamped. `scales` are those of the panel's first rows.
  __device__ Place at(u32 row, u32 column) const {
    row = min(row, (rows - 1) / 4 * 4);
    u32 panel_lines = Code::GLOBAL_LINES + divide_up(depth, SPAN) + depth / 8, span = column / SPAN;
    const uint4* panel = (const uint4*)start + (u64)(row / PANEL_ROWS) * panel_lines * LINE;
    auto line = [&](u32 index) { return panel + (Code::GLOBAL_LINES + index) * LINE; };
    return {panel, line(span * (1 + SPAN / 8)) + column % SPAN / Code::BLOCK * OF_BLOCK,
            line(span + 1 + column / 8) + row % PANEL_ROWS / 4};
  }

  __device__ Fetched fetch(u32 row, u32 column) const {
    Fetched fetched = {};
    if (Code::GLOBAL_LINES) fetched.global_scale = __ldg((const float*)at(row, column).panel);
    fetch_next(fetched, row, column);
    return fetched;
  }

  __device__ void fetch_next(Fetched& fetched, u32 row, u32 column) const {
    Place place = at(row, column);
    fetched.scales = __ldg((const Scales*)place.scales + row % PANEL_ROWS / 4);
    fetched.words = load_once(place.words);
  }

  __device__ Fetched joined(const Fetched& previous, const Fetched& fetched, u32) const {
    return {fetched.words, fetched.scales, previous.global_scale};
  }

  __device__ void stage(Staged& staged, u32 row, u32 column) const {
    u32 lane = threadIdx.x % WARP, index = lane % 16;
    cp_async(&staged.words[lane], at(row, column).words, true);
    Place piece = at(row, column / 32 * 32);
    if (index < OF_PIECE + Code::GLOBAL_LINES)
      cp_async(&staged.scales[lane / 16][index], index < OF_PIECE ? piece.scales + index : piece.panel, true);
  }

  __device__ static Fetched read(const Staged& staged) {
    u32 lane = threadIdx.x % WARP;
    const uint4* scales = staged.scales[lane / 16];
    return {staged.words[lane], ((const Scales*)(scales + lane % 4 * 8 / Code::BLOCK * OF_BLOCK))[lane / 4 % 4],
            Code::GLOBAL_LINES ? *(const float*)(scales + OF_PIECE) : 1.0f};
  }

  __device__ static uint4 decode(const Fetched& fetched, u32 row) {
    return Code::dequantize(of_row(fetched.words, row), fetched.scales, fetched.global_scale, row);
  }
};

// Only a model's own encodings are compiled, which saves start-up time and GPU memory. Each HAS_* is 0 or 1.
#define IF_0(...)
#define IF_1(...) __VA_ARGS__
#define IF_DIGIT(digit) IF_##digit
#define IF(has) IF_DIGIT(has)
#define FOR_EACH_BLOCK_PACKING(define)                                        \
  IF(HAS_SYMMETRIC_INT4)(define(symmetric_int4, BlockWeights<SymmetricInt4>)) \
  IF(HAS_NVFP4)(define(nvfp4, BlockWeights<Nvfp4>))                           \
  IF(HAS_MXFP4)(define(mxfp4, BlockWeights<Mxfp4>))
#define FOR_EACH_PACKING(define)                  \
  FOR_EACH_BLOCK_PACKING(define)                  \
  IF(HAS_INT4)(define(int4, PackedWeights<Int4>)) \
  IF(HAS_INT8)(define(int8, PackedWeights<Int8>)) \
  IF(HAS_FP8)(define(fp8, PackedWeights<Fp8>))
