// Kernels that make the compiler emit the forms that real ones use. The tests hold each one's reference.

typedef unsigned long long u64;

extern "C" __global__ void functions(const float* __restrict__ in, float* out) {
    float x = in[threadIdx.x];
    float* row = out + 8 * threadIdx.x;
    row[0] = expf(-x);
    row[1] = logf(x);
    row[2] = log1pf(x);
    row[3] = rsqrtf(x);
    row[4] = sqrtf(x) / (1.0f + x);
    row[5] = __expf(-x) + __log2f(x + 2.0f);
    row[6] = sinf(x * 65536.0f);  // large arguments take the slow path: a table, local memory and doubles
    row[7] = powf(x, 1.5f);
}

extern "C" __global__ void integers(const u64* in, u64* out) {
    u64 a = in[threadIdx.x], b = in[threadIdx.x + 1] >> (threadIdx.x % 60) | 1;
    u64* row = out + 6 * threadIdx.x;
    row[0] = a / b;
    row[1] = (long long)a % (long long)b;
    row[2] = a / 1000 + (int)a / 7;
    row[3] = (a << 13 | a >> 51) ^ __umul64hi(a, b);
    row[4] = min((short)a, (short)b) * (int)(unsigned char)(a >> 8);
    row[5] = __popcll(a) + __ffs((int)a) + __clz((int)b);
}

struct Rows {
    const float* in;
    float* out;
    int width;
    float scale;
};

// A block for each row. The width need not fill the last warp, so lanes diverge before each shuffle and barrier.
extern "C" __global__ void __launch_bounds__(128) softmax(Rows rows) {
    __shared__ float partial[4];
    extern __shared__ float weights[];
    long long start = (long long)(blockIdx.y * gridDim.x + blockIdx.x) * rows.width;
    float sum = 0.0f;
    for (int i = threadIdx.x; i < rows.width; i += blockDim.x) {
        sum += weights[i] = expf(rows.in[start + i] * rows.scale);
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = partial[0] + partial[1] + partial[2] + partial[3];
    for (int i = threadIdx.x; i < rows.width; i += blockDim.x) rows.out[start + i] = weights[rows.width - 1 - i] / sum;
}

extern "C" __global__ void narrow(const float4* in, uint2* out) {
    float4 x = in[threadIdx.x];
    uint2 packed;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed.x) : "f"(x.x), "f"(x.y));
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(packed.y) : "f"(x.z), "f"(x.w));
    out[threadIdx.x] = packed;
}

// Each thread loops for its own number of steps, and counts in local, shared or global memory through one pointer.
extern "C" __global__ void collatz(int* out) {
    __shared__ int shared[50][8];
    int local[8], thread = threadIdx.y * blockDim.x + threadIdx.x;
    int* counts = thread % 3 == 0 ? local : thread % 3 == 1 ? shared[thread] : out + 8 * thread;
    for (int i = 0; i < 8; i++) counts[i] = 0;
    for (unsigned n = thread + 1; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) counts[n % 8]++;
    for (int i = 0; i < 8; i++) out[8 * thread + i] = counts[i];
}
