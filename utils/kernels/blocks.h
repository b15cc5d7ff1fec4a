// What winograd.cc and direct.cc work with: matrices that are small enough for a core's cache,
// in the layout that their product reads fastest.
#pragma once

#include <bitset>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define HOT_LOOP [[gnu::flatten, gnu::noinline]]  // which then has all registers to itself

namespace zoo {

// A vector holds one value for each of several channels, and fills one register.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // NEON
#endif
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector Load(const float* from, long lanes = kLanes) {
  Vector value{};
  std::memcpy(&value, from, lanes * sizeof(float));
  return value;
}

inline void Store(Vector value, float* to, long lanes = kLanes) {
  std::memcpy(to, &value, lanes * sizeof(float));
}

constexpr long kCacheLine = 16;  // values

// Asks for a cache line that will soon be needed. The address need not be valid.
inline void Prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

constexpr int kRows = std::max(kLanes / 2, 4);  // of a product that is held in registers

// Returns a multiple of kLanes that cuts a range into at most `count` pieces, or leaves it whole.
inline long PieceSize(Range range, long count) {
  return std::max(1L, DivideUp(range.Pieces(kLanes), std::max(1L, count))) * kLanes;
}

// A matrix with channels as its columns, or one for each of Winograd's places. The vectors of one
// group of channels lie together, row after row. Rows and lanes past the last hold values that
// reach no result.
struct Block {
  Block(long row_count, long channels, long places = 1)
      : rows(DivideUp(row_count, kRows) * kRows), places(places),
        plane(rows * DivideUp(channels, kLanes) + 1),  // The 1 spreads places over cache sets.
        vectors(new Vector[places * plane]) {}
  Vector* At(long row, long channel) const { return &vectors[channel / kLanes * rows + row]; }
  const long rows, places, plane;
  const std::unique_ptr<Vector[]> vectors;
};

// Memory that is needed after a product, which brings it into the cache bit by bit. It is the
// values from `next` to `end`, and then more `runs`, of `length` values from each of `starts`.
struct Upcoming {
  void Fetch() {
    if (next >= end) {
      if (!runs) return;
      runs--, next = *starts++, end = next + length;
    }
    UNROLLED for (long i = 0; i < kStep; i += kCacheLine) Prefetch(next + i);
    next += kStep;
  }
  static constexpr long kStep = 64;
  const float *next = nullptr, *end = nullptr;
  const float* const* starts = nullptr;
  long runs = 0, length = 0;
};

constexpr int kPlaces = 36;
using Places = std::bitset<kPlaces>;

// The product of two blocks at every place, which either `adds` to the sums or replaces them.
struct Product {
  const Block &left, &right, &sums;
  long rows, depth, channels;
  bool adds;
  Upcoming upcoming[2];
  std::vector<Places> needless = {};  // for each kLanes rows of `left`, or only for the first ones
  bool Skips(long row, int place) const {
    return row / kLanes < long(needless.size()) && needless[row / kLanes][place];
  }
};

void Multiply(Product&& product);
void MultiplyTransposed(Product&& product);  // which transposes `left`

// A gradient whose parts are written by different tasks, and then added in a fixed order.
struct PartialSums {
  PartialSums(Filters<float> total, long count)
      : total(total), count(count), later(new float[(count - 1) * total.size()]) {}
  Filters<float> Part(long index) const {
    Filters<float> part = total;
    if (index) part.data = &later[(index - 1) * total.size()];
    return part;
  }
  void AddUp(const Parallel& parallel) const {
    const Range all{0, count > 1 ? total.size() : 0};
    parallel(all.Pieces(kTaskValues), [&](long task) {
      const auto [first, size] = all.Piece(task, kTaskValues);
      float* sums = total.data + first;
      for (long index = 1; index < count; index++)
        std::transform(sums, sums + size, Part(index).data + first, sums, std::plus());
    });
  }
  static constexpr long kTaskValues = 1 << 14;
  const Filters<float> total;
  const long count;
  const std::unique_ptr<float[]> later;
};

}  // namespace zoo
