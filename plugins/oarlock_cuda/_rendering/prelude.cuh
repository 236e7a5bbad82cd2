// What every rendered kernel may use. It includes no header, so NVRTC needs none and is quick.
// `I`, the unsigned type of positions, is defined before this. A block has 256 threads.

#define INLINE __device__ __forceinline__
typedef long long int64;
typedef unsigned long long uint64;

// 16-bit numbers are stored as their bits, and computed on as floats.
#ifdef __CUDA_ARCH__
INLINE float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
INLINE float from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
INLINE unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
}

// As in NumPy: NaN wins, a remainder has its divisor's sign, and integers divided by zero give zero.
template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T added(T a, T b) { return a + b; }
template <class T> INLINE T real_remainder(T a, T b) {
  T rest = fmod(a, b);
  return rest == 0 ? copysign((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> INLINE T real_quotient(T a, T b) {
  if (b == 0) return a / b;
  T rest = fmod(a, b), whole = (a - rest) / b;
  return rint(rest != 0 && (rest < 0) != (b < 0) ? whole - 1 : whole);
}
INLINE int64 whole_remainder(int64 a, int64 b) {
  int64 rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE int64 whole_quotient(int64 a, int64 b) {
  if (b == 0 || b == -1) return b * a;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// What a run keeps on the device, beside its values.
struct Header {
  uint64 fault;    // which check has failed first, from 1; once it is set, nothing is assigned
  int64 position;  // what that check found
  uint64 seed, first_draw;
};

INLINE void report(Header* header, I check, int64 position) {
  if (atomicCAS(&header->fault, 0ULL, (uint64)check) == 0) header->position = position;
}

// Philox 4x32-10 (Salmon et al., 2011): the bits follow from the seed, the draw and the element alone.
struct Bits { unsigned word[4]; };

INLINE Bits random_bits(uint64 seed, uint64 draw, uint64 element) {
  unsigned a = element, b = element >> 32, c = draw, d = draw >> 32, low = seed, high = seed >> 32;
#pragma unroll
  for (int turn = 0; turn < 10; ++turn, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    uint64 first = (uint64)0xd2511f53u * a, second = (uint64)0xcd9e8d57u * c;
    a = (unsigned)(second >> 32) ^ b ^ low, b = second;
    c = (unsigned)(first >> 32) ^ d ^ high, d = first;
  }
  return Bits{{a, b, c, d}};
}

// In [0, 1), from two of the words.
template <class T> INLINE T fraction(unsigned first, unsigned second) {
  if (sizeof(T) == 4) return (first >> 8) * (T)0x1p-24;
  return (((uint64)first << 32 | second) >> 11) * (T)0x1p-53;
}
template <class T> INLINE T uniform(Bits bits, T low, T high) {
  return fma(fraction<T>(bits.word[0], bits.word[1]), high - low, low);
}
template <class T> INLINE T normal(Bits bits) {
  T radius = sqrt(-2 * log(1 - fraction<T>(bits.word[0], bits.word[1])));
  return radius * cospi(2 * fraction<T>(bits.word[2], bits.word[3]));
}

// Dropout's words, bit for bit as the ops define them.
INLINE uint64 split_mix(uint64 x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}
INLINE unsigned finalized(unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}
INLINE int random_word(uint64 seed, uint64 draw, unsigned element) {
  uint64 keys = split_mix(split_mix(seed) + draw);
  return finalized(finalized(element + (unsigned)(keys >> 32)) + (unsigned)keys);
}
INLINE int hash_words(unsigned row, unsigned column) {
  unsigned x = row + column;
  x *= 2 * x + 1;
  x = x << 16 | x >> 16;
  return x * (2 * x + 1);
}

// Joins the values of a team, whose threads' numbers differ in the bits from `first` up to `stop`.
// All threads of the block must call it, and each gets its team's result.
template <class T, T (*join)(T, T)> INLINE T across_team(T value, unsigned first, unsigned stop) {
  __shared__ T board[256];
  for (unsigned bit = first; bit < stop; bit *= 2) {
    if (bit < 32) {
      value = join(value, __shfl_xor_sync(~0u, value, bit));
    } else {
      __syncthreads();
      board[threadIdx.x] = value;
      __syncthreads();
      value = join(value, board[threadIdx.x ^ bit]);
    }
  }
  return value;
}

// Whether this block is the last of its column in the grid to get here, and so sees what the others wrote.
// That leaves the ticket at zero, for the next kernel.
INLINE bool finishes_last(unsigned* tickets) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(tickets + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
  __syncthreads();
  __threadfence();
  return is_last;
}
