// The packed product for few rows an expert, where the time is that of reading the weights.
//
// A block takes one tile: up to TOKENS rows of one expert, and 32 rows of weights for each of ACROSS warps.
// ALONG warps share the summed axis, CHUNK values each at a time. The weights are operand A of the tensor
// cores, and the tokens operand B. A sum does not mind its order, so each lane decodes the codes that lie
// together in memory, and takes the values of x that belong to them.
//
// few_rows.py defines: IN, OUT, EXPERTS, TOKENS, ACROSS, ALONG, CHUNK, STAGES, GATED, RANK, GATHER, SCATTER.

typedef unsigned char byte;
typedef unsigned short bf16;
typedef unsigned int word;

struct Matrix {
    const byte* codes;
    const byte* scales;
    const float* tensor_scale;
    const bf16* lora_b;  // [experts or 1, OUT, RANK], or null
    const bf16* shrunk;  // [rows, RANK]: x times the LoRA's A and its scale
    long long lora_stride;
};

struct Problem {
    Matrix matrices[2];  // If GATED, the result is silu(first) * second. If not, both are the same.
    const bf16* x;
    bf16* y;
    const int* ends;   // null for a lone matrix
    const int* order;  // Row r reads row order[r] / GATHER of x, or if SCATTER writes row order[r] of y.
    long long rows;
};

constexpr int WARPS = ACROSS * ALONG, THREADS = 32 * WARPS, OCTETS = TOKENS / 8;
constexpr int SPAN = ALONG * CHUNK, STEPS = (IN + SPAN - 1) / SPAN;
// A piece is 16 bytes, which is what a lane copies or loads at once.
constexpr int ROW_PIECES = CHUNK / 32, X_PIECES = SPAN / 8;
constexpr int X_COPIES = (TOKENS * X_PIECES + THREADS - 1) / THREADS;
constexpr int ROW_SCALES = CHUNK / 16, CODE_BYTES = 32 * CHUNK / 2, WARP_BYTES = CODE_BYTES + 32 * ROW_SCALES;
constexpr int X_OFFSET = WARPS * WARP_BYTES, STAGE_BYTES = X_OFFSET + TOKENS * SPAN * 2;
constexpr float SHORTFALL = 256.0f;  // See hopper_decode.py, which decodes in the same way.

struct Tile {
    int expert, first, count;
};

// Counts the experts' tiles in order. Each lane looks at a run of experts.
__device__ Tile locate(const int* ends, int rows, int number, int lane) {
    if (ends == nullptr) return {0, number * TOKENS, min(rows - number * TOKENS, TOKENS)};
    constexpr int RUN = (EXPERTS + 31) / 32;
    int edges[RUN + 1], mine = 0;
#pragma unroll
    for (int i = 0; i <= RUN; i++) {
        int expert = min(lane * RUN + i, EXPERTS) - 1;
        edges[i] = expert < 0 ? 0 : min(max(ends[expert], 0), rows);
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) mine += (max(edges[i + 1] - edges[i], 0) + TOKENS - 1) / TOKENS;
    int through = mine;
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
        int below = __shfl_up_sync(~0u, through, gap);
        if (lane >= gap) through += below;
    }
    Tile tile = {0, 0, 0};
    number -= through - mine;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        int first = edges[i] + number * TOKENS;
        if (number >= 0 && first < edges[i + 1]) tile = {lane * RUN + i, first, min(edges[i + 1] - first, TOKENS)};
        number -= (max(edges[i + 1] - edges[i], 0) + TOKENS - 1) / TOKENS;
    }
    int owner = max(__ffs(__ballot_sync(~0u, tile.count > 0)) - 1, 0);
    return {__shfl_sync(~0u, tile.expert, owner), __shfl_sync(~0u, tile.first, owner),
            __shfl_sync(~0u, tile.count, owner)};
}

// Where a piece lies in shared memory. Eight lanes that load together then meet no bank twice.
__device__ int code_place(int row, int piece) { return 16 * ((row * ROW_PIECES + piece) ^ ((row & 2) << 1)); }
__device__ int x_place(int token, int piece) {
    return X_OFFSET + 16 * (token * X_PIECES + (piece ^ ((piece >> 3) & 1) ^ ((token & 1) << 1)));
}

template <int BYTES> __device__ void copy(byte* target, const void* source) {
    word place = __cvta_generic_to_shared(target);
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global" HINT " [%0], [%1], 16;" ::"r"(place), "l"(source) : "memory");
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8;" ::"r"(place), "l"(source) : "memory");
}

__device__ word times(word pair, word other) {
    word product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(pair), "r"(other), "r"(0x80008000u));
    return product;
}

// Two E4M3 bytes as two bf16 numbers, each 2^118 times too large.
__device__ word scale_pair(word bytes) {
    return times(times(__byte_perm(bytes, 0, 0x4140) << 4, 0x7B007B00u), 0x7B007B00u);
}

// Codes NUMBER and NUMBER + 4 of a word, times their scale.
template <int NUMBER> __device__ word decode(word codes, word scale) {
    word pair = NUMBER < 2 ? codes : codes >> 8;
    pair = NUMBER % 2 ? (pair & 0x00F000F0u) * 0x0104u : (pair & 0x000F000Fu) * 0x1040u;
    return times(pair & 0x81C081C0u, scale);
}

__device__ void mma(float (&total)[4], word a0, word a1, word a2, word a3, word b0, word b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// A lane's totals: [half of the warp's weights][octet of tokens][2 * weight row + token], for the weight rows
// 2 * (lane / 4) and the next, and the tokens 2 * (lane % 4) and the next.
typedef float Totals[2][OCTETS][4];

// Adds one stage, for the first `octets` octets of tokens. The recursion makes that number a constant.
template <int USED = OCTETS>
__device__ __forceinline__ void accumulate(Totals& totals, const byte* stage, int warp, int lane, int octets) {
    if constexpr (USED > 1)
        if (octets < USED) return accumulate<USED - 1>(totals, stage, warp, lane, octets);
    const byte* weights = stage + warp * WARP_BYTES;
#pragma unroll
    for (int part = 0; part < CHUNK / 128; part++) {
        int piece = 4 * part + lane % 4;
        word codes[4][4], scales[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = 16 * (i / 2) + 2 * (lane / 4) + i % 2;
            uint4 loaded = *(const uint4*)(weights + code_place(row, piece));
            codes[i][0] = loaded.x, codes[i][1] = loaded.y, codes[i][2] = loaded.z, codes[i][3] = loaded.w;
            scales[i] = scale_pair(*(const bf16*)(weights + CODE_BYTES + row * ROW_SCALES + 2 * piece));
        }
#pragma unroll
        for (int w = 0; w < 4; w++) {
            word x[USED][4];  // Values n and n + 4 of the word's eight.
#pragma unroll
            for (int octet = 0; octet < USED; octet++) {
                int place = x_place(8 * octet + lane / 4, warp / ACROSS * (CHUNK / 8) + 4 * piece + w);
                uint4 plain = *(const uint4*)(stage + place);
                x[octet][0] = __byte_perm(plain.x, plain.z, 0x5410), x[octet][1] = __byte_perm(plain.x, plain.z, 0x7632);
                x[octet][2] = __byte_perm(plain.y, plain.w, 0x5410), x[octet][3] = __byte_perm(plain.y, plain.w, 0x7632);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                word a[2][4];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    word eight = codes[2 * half + i][w];
                    word scale = __byte_perm(scales[2 * half + i], 0, w < 2 ? 0x1010 : 0x3232);
                    a[i][0] = decode<0>(eight, scale), a[i][1] = decode<1>(eight, scale);
                    a[i][2] = decode<2>(eight, scale), a[i][3] = decode<3>(eight, scale);
                }
#pragma unroll
                for (int n = 0; n < 4; n += 2)
#pragma unroll
                    for (int octet = 0; octet < USED; octet++)
                        mma(totals[half][octet], a[0][n], a[1][n], a[0][n + 1], a[1][n + 1], x[octet][n], x[octet][n + 1]);
            }
        }
    }
}

// Leaves the sum over the ALONG warps with the first of them.
__device__ __forceinline__ void reduce(Totals& totals, float4* shared, int warp, int lane) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        float(&own)[4] = totals[i / OCTETS][i % OCTETS];
        shared[i * THREADS + 32 * warp + lane] = make_float4(own[0], own[1], own[2], own[3]);
    }
    __syncthreads();
    if (warp >= ACROSS) return;
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        float(&own)[4] = totals[i / OCTETS][i % OCTETS];
#pragma unroll
        for (int along = 1; along < ALONG; along++) {
            float4 other = shared[i * THREADS + 32 * (warp + along * ACROSS) + lane];
            own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
        }
    }
}

// `b` is the first of the 16 rows of the LoRA's B, and `shrunk` the tile's first row.
__device__ __forceinline__ void add_lora(float (&totals)[OCTETS][4], const bf16* b, const bf16* shrunk, int count, int lane) {
#pragma unroll
    for (int start = 0; start < RANK; start += 16) {
        auto pair = [&](const bf16* matrix, int row, int offset) {
            int column = start + offset + 2 * (lane % 4);
            return column < RANK ? *(const word*)(matrix + row * RANK + column) : 0u;
        };
        int row = 2 * (lane / 4);
        word a0 = pair(b, row, 0), a1 = pair(b, row + 1, 0), a2 = pair(b, row, 8), a3 = pair(b, row + 1, 8);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            int token = min(8 * octet + lane / 4, count - 1);
            mma(totals[octet], a0, a1, a2, a3, pair(shrunk, token, 0), pair(shrunk, token, 8));
        }
    }
}

__device__ void store_pair(bf16* target, float first, float second) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*(word*)target) : "f"(first), "f"(second));
}

__device__ float gate(float gating, float value) { return __fdividef(gating, 1.0f + __expf(-gating)) * value; }

extern "C" __global__ void __launch_bounds__(THREADS) product(const Problem problem) {
    extern __shared__ __align__(128) byte shared[];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, along = warp / ACROSS * CHUNK;
    const Tile tile = locate(problem.ends, problem.rows, blockIdx.y, lane);
    if (tile.count <= 0) return;

    const int left = (blockIdx.x * ACROSS + warp % ACROSS) * (GATED ? 16 : 32);
    int columns[2];  // Of y, where each half starts. A half beyond the edge repeats the last, and is not stored.
    const byte* codes[2];
    float tensor_scales[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const Matrix& matrix = problem.matrices[half];
        columns[half] = min(left + (GATED ? 0 : 16 * half), OUT - 16);
        long long row = (long long)tile.expert * OUT + columns[half] + lane / ROW_PIECES;
        codes[half] = matrix.codes + row * (IN / 2) + along / 2 + 16 * (lane % ROW_PIECES);
        tensor_scales[half] = matrix.tensor_scale[tile.expert] * SHORTFALL;
    }
    const long long own_row = (long long)tile.expert * OUT + (lane < 16 ? columns[0] : columns[1]) + lane % 16;
    const byte* scales = (lane < 16 ? problem.matrices[0].scales : problem.matrices[1].scales) + own_row * (IN / 16) + along / 16;
    int x_rows[X_COPIES];
#pragma unroll
    for (int i = 0; i < X_COPIES; i++) {
        int token = (i * THREADS + threadIdx.x) / X_PIECES, row = tile.first + token;
        x_rows[i] = token >= tile.count ? -1 : GATHER ? problem.order[row] / max(GATHER, 1) : row;
    }

    // Tokens that the tile lacks are not copied. What lies in their place reaches only their own results.
    auto fetch = [&](int step) {
        byte* stage = shared + step % STAGES * STAGE_BYTES;
        if (step * SPAN + along < IN) {
            byte* weights = stage + warp * WARP_BYTES;
#pragma unroll
            for (int i = 0; i < ROW_PIECES; i++) {
                int row = i * (32 / ROW_PIECES);
                copy<16>(weights + code_place(row + lane / ROW_PIECES, lane % ROW_PIECES),
                         codes[row / 16] + row % 16 * (IN / 2) + step * (SPAN / 2));
            }
            copy<ROW_SCALES>(weights + CODE_BYTES + lane * ROW_SCALES, scales + step * (SPAN / 16));
        }
#pragma unroll
        for (int i = 0; i < X_COPIES; i++) {
            int number = i * THREADS + threadIdx.x, column = step * SPAN + 8 * (number % X_PIECES);
            if (x_rows[i] >= 0 && column < IN)
                copy<16>(stage + x_place(number / X_PIECES, number % X_PIECES), problem.x + (long long)x_rows[i] * IN + column);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

#pragma unroll
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    const bf16* lora_b[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const Matrix& matrix = problem.matrices[half];
        lora_b[half] = matrix.lora_b + tile.expert * matrix.lora_stride + columns[half] * RANK;
        if (RANK && matrix.lora_b && lane < RANK) asm volatile("prefetch.global.L2 [%0];" ::"l"(lora_b[half] + 16 * lane));
    }
    Totals totals = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();  // All have this stage, and none still reads the one that is filled next.
        fetch(step + STAGES - 1);
        if (step * SPAN + along < IN) accumulate(totals, shared + step % STAGES * STAGE_BYTES, warp, lane, (tile.count + 7) / 8);
    }
    if (ALONG > 1) reduce(totals, (float4*)shared, warp, lane);
    if (warp >= ACROSS) return;

#if RANK && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");  // Until here, the kernel that makes `shrunk` ran beside this.
#endif
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int i = 0; i < 4 * OCTETS; i++) totals[half][i / 4][i % 4] *= tensor_scales[half];
        const Matrix& matrix = problem.matrices[half];
        if (RANK && matrix.lora_b) add_lora(totals[half], lora_b[half], matrix.shrunk + (long long)tile.first * RANK, tile.count, lane);
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        int octet = i / 2, n = i % 2, token = 8 * octet + 2 * (lane % 4) + n;
        if (token >= tile.count || left >= OUT) continue;
        long long row = SCATTER ? problem.order[tile.first + token] : tile.first + token;
        bf16* target = problem.y + row * OUT + left + 2 * (lane / 4);
        const float(&first)[4] = totals[0][octet], (&second)[4] = totals[1][octet];
        if (GATED) {
            store_pair(target, gate(first[n], second[n]), gate(first[n + 2], second[n + 2]));
        } else {
            store_pair(target, first[n], first[n + 2]);
            if (left + 16 < OUT) store_pair(target + 16, second[n], second[n + 2]);
        }
    }
}
