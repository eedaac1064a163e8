// The codec on a GPU. format.py defines the bytes, and each step mirrors its counterpart in reference.py.
//
// One warp takes one block of masked values at a time. It needs no atomics and no second kernel, and a block of any
// length works: values that do not fit in shared memory are read again.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifndef EMULATED
#define DYNAMIC_SHARED(name) extern __shared__ float name[]
// CuPy compiles with denormals flushed to zero, and the compiler fuses products with sums. Either would change the
// bytes, and neither touches inline PTX.
#define EXACT(name, instruction)                                    \
  __device__ __forceinline__ float name(float a, float b) {         \
    float result;                                                   \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                  \
  }
EXACT(add, "add.rn.f32")
EXACT(subtract, "sub.rn.f32")
EXACT(multiply, "mul.rn.f32")
EXACT(divide, "div.rn.f32")
#endif

constexpr u32 WARP = 32, ALL = 0xFFFFFFFFu, SIGN = 0x80000000u;
constexpr u32 UNQUANTIZED = 32, NAN_SCALE = 0x7FC0, LARGEST_SCALE = 0x7F7F, INFINITY_BITS = 0x7F800000;
constexpr float FRACTION = 16777216.0f;

struct Mask {
  u32 length, count, key, half_bits;
  u64 stride;  // length / count, with 32 bits of fraction.
};

struct Block {
  u32 length, kept, index_bits, scale_bytes, position_bytes, code_bytes;
  __device__ u32 bytes() const { return scale_bytes + position_bytes + code_bytes; }
};

#define MASK_PARAMETERS u32 length, u32 count, u32 key, u32 half_bits, u64 stride
#define BLOCK_PARAMETERS(b) u32 b##0, u32 b##1, u32 b##2, u32 b##3, u32 b##4, u32 b##5
#define BLOCK(b) Block{b##0, b##1, b##2, b##3, b##4, b##5}

__device__ u32 mix(u32 word) {
  for (int round = 0; round < 2; round++) word = ((word >> 16) ^ word) * 0x45D9F3Bu;
  return (word >> 16) ^ word;
}

__device__ u32 locate(const Mask& mask, u32 counter) {
  if (mask.half_bits) {
    const u32 low = (1u << mask.half_bits) - 1;
    do {
      u32 left = counter >> mask.half_bits, right = counter & low;
      for (u32 round = 0; round < 4; round++) {
        const u32 mixed = left ^ (mix((right + (round << 16)) ^ mask.key) & low);
        left = right;
        right = mixed;
      }
      counter = left << mask.half_bits | right;
    } while (counter >= mask.length);
    return counter;
  }
  // The estimate is at most one too low. A 64-bit division would cost more than the load.
  u32 position = (u32)(counter * mask.stride >> 32);
  position += ((u64)counter * mask.length - (u64)position * mask.count >= mask.count) + mask.key;
  return position >= mask.length ? position - mask.length : position;
}

__device__ u32 magnitude(float value) { return min(__float_as_uint(value) & ~SIGN, INFINITY_BITS); }

// From the bits, since a comparison would take a denormal for zero.
__device__ bool negative(float value) { return __float_as_uint(value) > SIGN; }

template <typename T>
__device__ T warp_sum(T value) {
  for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL, value, distance);
  return value;
}

__device__ u32 warp_max(u32 value) {
  for (int distance = WARP / 2; distance; distance /= 2) value = max(value, __shfl_xor_sync(ALL, value, distance));
  return value;
}

__device__ u32 lanes_before(u32 ballot) { return __popc(ballot & ((1u << threadIdx.x) - 1)); }

// Write `count` numbers of `width` bits. Each lane assembles whole bytes.
__device__ void pack(const u32* numbers, u32 count, u32 width, u8* out) {
  for (u32 byte = threadIdx.x; byte * 8 < count * width; byte += WARP) {
    u32 bits = 0;
    for (u32 i = byte * 8 / width; i < count && i * width < byte * 8 + 8; i++) {
      const int shift = (int)(i * width) - (int)(byte * 8);
      bits |= shift >= 0 ? numbers[i] << shift : numbers[i] >> -shift;
    }
    out[byte] = (u8)bits;
  }
}

__device__ u32 unpack(const u8* in, u32 index, u32 width) {
  const u32 start = index * width;
  u64 bits = 0;
  for (u32 byte = start / 8; byte * 8 < start + width; byte++) bits |= (u64)in[byte] << (byte - start / 8) * 8;
  return (u32)(bits >> start % 8 & ((1ull << width) - 1));
}

__device__ u32 quantize(float value, float divisor, u32 bits, bool noisy, float noise) {
  if (bits == 1 && !noisy) return negative(value);
  const float ratio = divide(value, divisor);
  if (bits == 1) return negative(subtract(ratio, subtract(multiply(2.0f, noise), 1.0f)));
  const int levels = (1 << (bits - 1)) - 1;
  float scaled = multiply(ratio, (float)levels);
  if (noisy) scaled = add(scaled, noise);
  const int rounded = noisy ? min(__float2int_rd(scaled), negative(scaled) ? -1 : levels) : __float2int_rn(scaled);
  return min(max(rounded, -levels), levels) + levels;
}

// payload = quantize(top_k(mask(x - base))), where base may be null. Shared memory holds `room` values.
extern "C" __global__ void __launch_bounds__(WARP)
    encode(const float* __restrict__ x, const float* __restrict__ base, u8* __restrict__ payload, MASK_PARAMETERS,
           BLOCK_PARAMETERS(whole), u32 full, BLOCK_PARAMETERS(rest), u32 bits, u32 noisy, u32 noise_key, u32 room) {
  DYNAMIC_SHARED(held);
  __shared__ u32 indices[2 * WARP], codes[2 * WARP];
  const Mask mask{length, count, key, half_bits, stride};
  const u32 lane = threadIdx.x;
  for (u32 number = blockIdx.x; number < full + (rest0 > 0); number += gridDim.x) {
    const Block block = number < full ? BLOCK(whole) : BLOCK(rest);
    const u32 first = number * whole0;
    auto load = [&](u32 i) {
      const u32 position = locate(mask, first + i);
      return base ? subtract(x[position], base[position]) : x[position];
    };
    // A lane reads back only what it stored itself, so this needs no barrier.
    auto value = [&](u32 i) { return i < room ? held[i] : load(i); };
    auto count_from = [&](u32 threshold) {
      u32 found = 0;
      for (u32 i = lane; i < block.length; i += WARP) found += magnitude(value(i)) >= threshold;
      return warp_sum(found);
    };

    u32 top = 0;
#pragma unroll 8
    for (u32 i = lane; i < block.length; i += WARP) {
      const float loaded = load(i);
      if (i < room) held[i] = loaded;
      top = max(top, magnitude(loaded));
    }
    top = warp_max(top);

    u32 threshold = 0, reached = block.length;
    for (int bit = 30; bit >= 0 && reached != block.kept; bit--) {
      const u32 trial = threshold | 1u << bit, found = trial > top ? 0 : count_from(trial);
      if (found >= block.kept) threshold = trial, reached = found;
    }
    u32 ties = block.kept - count_from(threshold + 1);

    const bool usable = top > 0 && top < INFINITY_BITS;
    u32 size = top;
    if (bits == 1 && usable && !noisy) {
      auto steps_of = [&](u32 of) { return (u64)multiply(divide(__uint_as_float(of), __uint_as_float(top)), FRACTION); };
      u64 steps = 0;
      for (u32 i = lane; i < block.length; i += WARP) {
        const u32 found = magnitude(value(i));
        if (found > threshold) steps += steps_of(found);
      }
      steps = warp_sum(steps) + ties * steps_of(threshold);
      size = magnitude(multiply(divide((float)(steps / block.kept), FRACTION), __uint_as_float(top)));
    }
    const u32 scale = top < INFINITY_BITS ? min((size + 0xFFFF) >> 16, LARGEST_SCALE) : NAN_SCALE;
    const float divisor = usable ? __uint_as_float(scale << 16) : 1.0f;

    u8* const out = payload + (u64)number * BLOCK(whole).bytes();
    u8* const places = out + block.scale_bytes;
    if (lane < block.scale_bytes) out[lane] = (u8)(scale >> 8 * lane);
    u32 waiting = 0, written = 0;
    for (u32 start = 0; start < block.length; start += WARP) {
      const u32 i = start + lane;
      const float candidate = i < block.length ? value(i) : 0.0f;
      const bool tied = i < block.length && magnitude(candidate) == threshold;
      const u32 tied_lanes = __ballot_sync(ALL, tied);
      const bool chosen = magnitude(candidate) > threshold || (tied && lanes_before(tied_lanes) < ties);
      const u32 chosen_lanes = __ballot_sync(ALL, chosen);
      ties -= min(ties, (u32)__popc(tied_lanes));
      if (!block.index_bits && lane < 4 && start / 8 + lane < block.position_bytes)
        places[start / 8 + lane] = (u8)(chosen_lanes >> 8 * lane);
      if (chosen) {
        const u32 slot = waiting + lanes_before(chosen_lanes), raw = __float_as_uint(candidate);
        const float noise = noisy ? multiply((float)(mix(mix(first + i) ^ noise_key) >> 8), 1 / FRACTION) : 0.0f;
        indices[slot] = i;
        codes[slot] = bits != UNQUANTIZED            ? quantize(usable ? candidate : 0.0f, divisor, bits, noisy, noise)
                      : (raw & ~SIGN) > INFINITY_BITS ? NAN_SCALE << 16
                                                      : raw;
      }
      waiting += __popc(chosen_lanes);
      // 32 numbers of any width fill whole bytes.
      while (waiting >= WARP || (waiting && start + WARP >= block.length)) {
        const u32 batch = min(waiting, WARP);
        __syncwarp();
        if (block.index_bits && block.position_bytes)
          pack(indices, batch, block.index_bits, places + written / 8 * block.index_bits);
        pack(codes, batch, bits, places + block.position_bytes + written / 8 * bits);
        waiting -= batch;
        written += batch;
        __syncwarp();
        if (lane < waiting) indices[lane] = indices[WARP + lane], codes[lane] = codes[WARP + lane];
        __syncwarp();
      }
    }
  }
}

// For each of `rows` payloads in turn: target += weight * decode(payload), and the same for `second` unless it is null.
extern "C" __global__ void __launch_bounds__(WARP)
    add_decoded(const u8* __restrict__ payloads, float* target, float* second, MASK_PARAMETERS,
                BLOCK_PARAMETERS(whole), u32 full, BLOCK_PARAMETERS(rest), u32 bits, u32 rows, u64 row_stride,
                float weight) {
  const Mask mask{length, count, key, half_bits, stride};
  const u32 lane = threadIdx.x;
  for (u32 number = blockIdx.x; number < full + (rest0 > 0); number += gridDim.x) {
    const Block block = number < full ? BLOCK(whole) : BLOCK(rest);
    for (u32 row = 0; row < rows; row++) {
      const u8* const in = payloads + row * row_stride + (u64)number * BLOCK(whole).bytes();
      const u8* const places = in + block.scale_bytes;
      const float scale = block.scale_bytes ? __uint_as_float(unpack(in, 0, 16) << 16) : 0.0f;
      auto apply = [&](u32 i, u32 rank) {
        if (i >= block.length || rank >= block.kept) return;  // A damaged payload must not become a wild address.
        const u32 code = unpack(places + block.position_bytes, rank, bits), position = locate(mask, number * whole0 + i);
        float value = __uint_as_float(code);
        if (bits != UNQUANTIZED) {
          const int levels = (1 << (bits - 1)) - 1;
          value = multiply(bits == 1 ? (code ? -1.0f : 1.0f) : divide((float)((int)code - levels), (float)levels), scale);
        }
        value = multiply(value, weight);
        target[position] = add(target[position], value);
        if (second) second[position] = add(second[position], value);
      };
      if (block.position_bytes && !block.index_bits) {
        for (u32 start = 0, seen = 0; start < block.length; start += WARP) {
          const u32 word = unpack(places + start / 8, 0, min(WARP, block.length - start));
          if (word >> lane & 1) apply(start + lane, seen + lanes_before(word));
          seen += __popc(word);
        }
      } else {
        for (u32 rank = lane; rank < block.kept; rank += WARP)
          apply(block.position_bytes ? unpack(places, rank, block.index_bits) : rank, rank);
      }
      __syncwarp();  // The next row may reach the same positions from other lanes.
    }
  }
}
