// The matrix product, in which every convolution spends most of its time.
#include "blocks.h"

namespace zoo {
namespace {

// Computes kGroups vectors of each row of one place's product, kRows rows at a time in registers.
template <bool kTransposed, int kGroups>
HOT_LOOP void MultiplyGroups(Product& product, int place, long channel) {
  const Block &left = product.left, &right = product.right, &sums = product.sums;
  const long right_rows = right.rows, sum_rows = sums.rows, depth = product.depth;
  // Unless they are volatile, GCC loads them again for each row, which costs AVX2 a quarter.
  const volatile Vector* weights = right.At(0, channel) + place * right.plane;
  for (long row = 0; row < product.rows; row += kRows) {
    if (!kTransposed && product.Skips(row, place)) continue;
    Vector total[kRows][kGroups] = {};
    for (long start = 0; start < depth; start += kLanes) {
      if (kTransposed && product.Skips(start, place)) continue;
      const Vector* corner = kTransposed ? left.At(start, row) : left.At(row, start);
      const float* factors = reinterpret_cast<const float*>(corner + place * left.plane);
      factors += kTransposed ? row % kLanes : 0;
      auto accumulate = [&](long k) {
        if (k % (kLanes / 2) == 0) product.upcoming[k > 0].Fetch();
        Vector loaded[kGroups];
        UNROLLED for (int j = 0; j < kGroups; j++) loaded[j] = weights[j * right_rows + start + k];
        UNROLLED for (int i = 0; i < kRows; i++) {
          const float factor = factors[kTransposed ? k * kLanes + i : i * kLanes + k];
          UNROLLED for (int j = 0; j < kGroups; j++) total[i][j] += factor * loaded[j];
        }
      };
      if (start + kLanes <= depth) {
        UNROLLED for (int k = 0; k < kLanes; k++) accumulate(k);
      } else {
        for (long k = 0; k < depth - start; k++) accumulate(k);
      }
    }
    Vector* to = sums.At(row, channel) + place * sums.plane;
    if (product.adds)
      UNROLLED for (int j = 0; j < kGroups; j++)
        UNROLLED for (int i = 0; i < kRows; i++) total[i][j] += to[j * sum_rows + i];
    UNROLLED for (int j = 0; j < kGroups; j++)
      UNROLLED for (int i = 0; i < kRows; i++) to[j * sum_rows + i] = total[i][j];
  }
}

template <bool kTransposed>
void MultiplyPlaces(Product& product) {
  for (int place = 0; place < product.sums.places; place++)
    for (long channel = 0; channel < product.channels;) {
      const long remaining = DivideUp(product.channels - channel, kLanes);
      const long groups = remaining == 4 ? 2 : std::min(remaining, 3L);  // One alone is slowest.
      if (groups == 3) MultiplyGroups<kTransposed, 3>(product, place, channel);
      if (groups == 2) MultiplyGroups<kTransposed, 2>(product, place, channel);
      if (groups == 1) MultiplyGroups<kTransposed, 1>(product, place, channel);
      channel += groups * kLanes;
    }
}

}  // namespace

void Multiply(Product&& product) { MultiplyPlaces<false>(product); }
void MultiplyTransposed(Product&& product) { MultiplyPlaces<true>(product); }

}  // namespace zoo
