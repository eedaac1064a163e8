// Runs the very source of kernels.cu on the CPU: a thread for each lane of a warp, and a barrier for each warp
// operation. Every buffer is its own allocation of the exact size, so that AddressSanitizer sees any overrun.
//
// It serves launches on standard input: the kernel's number, the grid, the shared bytes, and then each argument as its
// size in bytes and its content (size -1 for a null pointer). It answers with every buffer's content.
#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <tuple>
#include <vector>

#define EMULATED
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define DYNAMIC_SHARED(name) float* name = dynamic_shared

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx;
Index gridDim;
float* dynamic_shared;
std::barrier<> warp(32);
using std::max;
using std::min;

void __syncwarp() { warp.arrive_and_wait(); }

// Two boards in turn: a lane can be at most one operation ahead of the slowest.
const uint64_t* share(uint64_t value) {
  static uint64_t boards[2][32];
  thread_local int turn = 0;
  uint64_t* board = boards[turn ^= 1];
  board[threadIdx.x] = value;
  __syncwarp();
  return board;
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return (T)share(value)[threadIdx.x ^ distance];
}

unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* votes = share(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; lane++) ballot |= (unsigned)votes[lane] << lane;
  return ballot;
}

int __popc(unsigned word) { return std::popcount(word); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
float __uint_as_float(unsigned word) { return std::bit_cast<float>(word); }
// CuPy has these two flush a denormal to zero.
float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0.0f : value; }
int __float2int_rn(float value) { return (int)std::nearbyint(flushed(value)); }
int __float2int_rd(float value) { return (int)std::floor(flushed(value)); }
float add(float a, float b) { return a + b; }
float subtract(float a, float b) { return a - b; }
float multiply(float a, float b) { return a * b; }
float divide(float a, float b) { return a / b; }

#include "kernels.cu"

std::vector<std::pair<void*, int64_t>> buffers;

int64_t read_number() {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

template <typename T>
T read_argument() {
  const int64_t size = read_number();
  T value{};
  void* content = &value;
  if constexpr (std::is_pointer_v<T>) {
    if (size < 0) return nullptr;
    value = (T)(content = buffers.emplace_back(malloc(size), size).first);
  } else if (size != sizeof(T)) {
    fprintf(stderr, "An argument has %ld bytes, and the kernel takes %zu.\n", size, sizeof(T));
    abort();
  }
  if (fread(content, 1, size, stdin) != (size_t)size) abort();
  return value;
}

template <typename... Parameters>
void launch(void (*kernel)(Parameters...)) {
  gridDim.x = read_number();
  std::vector<float> shared(read_number() / sizeof(float), NAN);
  dynamic_shared = shared.data();
  const std::tuple<Parameters...> arguments{read_argument<Parameters>()...};
  std::vector<std::jthread> lanes;
  for (unsigned lane = 0; lane < 32; lane++)
    lanes.emplace_back([&, lane] {
      threadIdx.x = lane;
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        std::apply(kernel, arguments);
        __syncwarp();
      }
    });
  lanes.clear();
}

int main() {
  while (true) {
    read_number() ? launch(add_decoded) : launch(encode);
    for (auto [content, size] : buffers) {
      fwrite(content, 1, size, stdout);
      free(content);
    }
    buffers.clear();
    fflush(stdout);
  }
}
