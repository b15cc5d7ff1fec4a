// Winograd's F(4x4, 3x3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks"
// (arXiv:1509.09308), whose letters this file uses.
//
// The input is cut into 6x6 tiles d that start four pixels apart. For each, a 3x3 filter g gives
// 4x4 outputs with 36 multiplications in place of 144:
//
//     V = Bt d B        U = G g Gt        M = U * V, place by place        Y = At M A
//
// Summed over the input channels, M is a matrix product for each of the 36 places (their section
// 4.1). Every step is linear, so the filters' gradient is their transposes in reverse:
//
//     dM = A dY At      dU = V * dM, summed over the tiles                 dg = Gt dU G
//
// V, U and M are never stored whole. A task works through blocks of them that fit a core's cache.
#include <cstring>
#include <memory>
#include <vector>

#include "kernels.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define HOT_LOOP [[gnu::flatten, gnu::noinline]]  // which then has all registers to itself

namespace zoo {
namespace {

// A vector holds one value for each of several channels, and fills one register.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // NEON
#endif
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

Vector Load(const float* from, long lanes) {
  Vector value{};
  std::memcpy(&value, from, lanes * sizeof(float));
  return value;
}

void Store(Vector value, float* to, long lanes) { std::memcpy(to, &value, lanes * sizeof(float)); }

// Calls `visit(channel, lanes)` for each vector of channels. For all but the last, `lanes` is a
// constant, so that a load or a store is one instruction.
template <class Visit>
void ForEachVector(long channels, Visit visit) {
  long channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) visit(channel, kLanes);
  if (channel < channels) visit(channel, channels - channel);
}

template <int kHeight, int kWidth>
struct Table {
  float rows[kHeight][kWidth];
  constexpr Table<kWidth, kHeight> Transposed() const {
    Table<kWidth, kHeight> result{};
    for (int i = 0; i < kHeight; i++)
      for (int j = 0; j < kWidth; j++) result.rows[j][i] = rows[i][j];
    return result;
  }
};

// The matrices interpolate at 0, a, -a, b, -b and infinity. With a = 1 and b = 2 they are those of
// the paper's section 4.3. Points nearer to 1 give several times less rounding error.
constexpr float a = 0.75, b = 1.5, aa = a * a, bb = b * b;
constexpr float over_a = 1 / (2 * aa * (aa - bb)), over_b = 1 / (2 * bb * (bb - aa));
constexpr Table<6, 6> Bt = {{
    {aa * bb,       0, -aa - bb,        0, 1, 0},
    {      0, -a * bb,      -bb,        a, 1, 0},
    {      0,  a * bb,      -bb,       -a, 1, 0},
    {      0, -b * aa,      -aa,        b, 1, 0},
    {      0,  b * aa,      -aa,       -b, 1, 0},
    {      0, aa * bb,        0, -aa - bb, 0, 1},
}};
constexpr Table<6, 3> G = {{
    {1 / (aa * bb),           0,           0},
    {       over_a,  a * over_a, aa * over_a},
    {       over_a, -a * over_a, aa * over_a},
    {       over_b,  b * over_b, bb * over_b},
    {       over_b, -b * over_b, bb * over_b},
    {            0,           0,           1},
}};
constexpr Table<4, 6> At = {{
    {1,      1,       1,      1,       1, 0},
    {0,      a,      -a,      b,      -b, 0},
    {0,     aa,      aa,     bb,      bb, 0},
    {0, aa * a, -aa * a, bb * b, -bb * b, 1},
}};
constexpr auto A = At.Transposed();
constexpr auto Gt = G.Transposed();

// Computes T X Tt for a square X, which `read(row, column)` gives. Once the loops are unrolled, the
// compiler drops the table's zeros and ones.
template <int kOut, int kIn, class Read, class Write>
void Transform(const Table<kOut, kIn>& table, Read read, Write write) {
  auto dot = [&](int row, const Vector* values) {
    Vector sum = -Vector{};  // Only minus zero changes nothing that is added to it.
    UNROLLED for (int i = kIn - 1; i >= 0; i--)
      if (table.rows[row][i] != 0) sum += table.rows[row][i] * values[i];
    return sum;
  };
  Vector half[kOut][kIn], column[kIn];
  UNROLLED for (int x = 0; x < kIn; x++) {
    UNROLLED for (int y = 0; y < kIn; y++) column[y] = read(y, x);
    UNROLLED for (int y = 0; y < kOut; y++) half[y][x] = dot(y, column);
  }
  UNROLLED for (int y = 0; y < kOut; y++)
    UNROLLED for (int x = 0; x < kOut; x++) write(y, x, dot(x, half[y]));
}

constexpr int kPlaces = 36;
constexpr int kRows = std::max(kLanes / 2, 4);  // of a product that is held in registers

// The most channels in a block. Blocks of 128 overflow a core's own cache, which pays only where the
// shared cache is as fast as AMD's. No other maker's processors have SSE4a.
#if defined(__SSE4A__)
constexpr long kPanel = 128;
#else
constexpr long kPanel = 64;
#endif

// A matrix for each place, with channels as its columns. The vectors of one group of channels lie
// together, row after row. Rows and lanes past the last hold values that reach no result.
struct Block {
  Block(long row_count, long channels)
      : rows(DivideUp(row_count, kRows) * kRows),
        plane(rows * DivideUp(channels, kLanes) + 1),  // The 1 spreads places over cache sets.
        vectors(new Vector[kPlaces * plane]) {}
  Vector* At(long row, long channel) const { return &vectors[channel / kLanes * rows + row]; }
  auto Reader(long row, long channel) const {
    return [at = At(row, channel), step = plane](int y, int x) { return at[(6 * y + x) * step]; };
  }
  auto Writer(long row, long channel) const {
    return [at = At(row, channel), step = plane](int y, int x, Vector value) {
      at[(6 * y + x) * step] = value;
    };
  }
  const long rows, plane;
  const std::unique_ptr<Vector[]> vectors;
};

// Numbers the tiles of an output, image by image and row by row.
struct Tiling {
  Tiling(long images, long height, long width)
      : down(DivideUp(height, 4)), across(DivideUp(width, 4)), all{0, images * down * across} {}

  // Points to each pixel of a tile at channel `first`, or to `outside` if the image lacks it.
  template <int kSide, class Float>
  void Locate(long tile, Images<Float> images, Padding padding, long first, Float* outside,
              Float* (&pixels)[kSide][kSide]) const {
    const long image = tile / across / down;
    const long top = tile / across % down * 4 - padding.top;
    const long left = tile % across * 4 - padding.left;
    UNROLLED for (int y = 0; y < kSide; y++) {
      const bool has_row = image < images.count && 0 <= top + y && top + y < images.height;
      const long row = (image * images.height + top + y) * images.width;
      UNROLLED for (int x = 0; x < kSide; x++) {
        const bool is_inside = has_row && 0 <= left + x && left + x < images.width;
        const long offset = (row + left + x) * images.channels + first;
        pixels[y][x] = is_inside ? images.data + offset : outside;
      }
    }
  }

  // Returns a number of tiles, in multiples of kRows, that cuts all into at most `count` pieces.
  long PieceSize(long count) const {
    return std::max(1L, DivideUp(all.Pieces(kRows), std::max(1L, count))) * kRows;
  }

  const long down, across;
  const Range all;
};

// Computes V with the table Bt, or dM with A. It fills whole multiples of kRows rows.
template <int kSide>
HOT_LOOP void TransformTiles(Images<const float> images, Padding padding, const Tiling& tiling,
                             Range tiles, Range channels, const Block& block) {
  static constexpr float kZeros[kPanel] = {};
  // Only the last images have no more pixels behind them for a whole vector to run into.
  const long last_images = DivideUp(kLanes, std::max(1L, images.size() / images.count));
  const long last_tiles = (images.count - last_images) * tiling.down * tiling.across;
  const float* pixels[kSide][kSide];
  for (long row = 0; row < tiles.Pieces(kRows) * kRows; row++) {
    const long tile = tiles.first + row;
    tiling.Locate(tile, images, padding, channels.first, +kZeros, pixels);
    const long readable = tile < last_tiles ? channels.Pieces(kLanes) * kLanes : channels.count;
    ForEachVector(readable, [&](long channel, long lanes) {
      auto read = [&](int y, int x) { return Load(pixels[y][x] + channel, lanes); };
      if constexpr (kSide == 6) Transform(Bt, read, block.Writer(row, channel));
      if constexpr (kSide == 4) Transform(A, read, block.Writer(row, channel));
    });
  }
}

// Computes Y, and writes it into the output.
HOT_LOOP void TransformOutputs(const Block& m, const Tiling& tiling, Range tiles, Range channels,
                               Images<float> output) {
  float *pixels[4][4], discarded[kPanel];
  for (long row = 0; row < tiles.count; row++) {
    tiling.Locate(tiles.first + row, output, {0, 0}, channels.first, +discarded, pixels);
    ForEachVector(channels.count, [&](long channel, long lanes) {
      auto write = [&](int y, int x, Vector value) { Store(value, pixels[y][x] + channel, lanes); };
      Transform(At, m.Reader(row, channel), write);
    });
  }
}

// Some inputs and outputs of filters that are stored as [3][3][all_inputs][all_outputs].
struct FilterPanel {
  Range inputs, outputs;
  long all_inputs, all_outputs;
  long Offset(int y, int x, long input, long output) const {
    return ((3 * y + x) * all_inputs + inputs.first + input) * all_outputs + outputs.first + output;
  }
};

// Computes U, with a row for each input.
HOT_LOOP void TransformFilters(const float* g, FilterPanel panel, const Block& u) {
  for (long row = 0; row < panel.inputs.count; row++)
    ForEachVector(panel.outputs.count, [&](long channel, long lanes) {
      auto read = [&](int y, int x) { return Load(g + panel.Offset(y, x, row, channel), lanes); };
      Transform(G, read, u.Writer(row, channel));
    });
}

HOT_LOOP void TransformFilterGradient(const Block& du, FilterPanel panel, float* dg) {
  for (long row = 0; row < panel.inputs.count; row++)
    ForEachVector(panel.outputs.count, [&](long channel, long lanes) {
      Transform(Gt, du.Reader(row, channel), [&](int y, int x, Vector value) {
        Store(value, dg + panel.Offset(y, x, row, channel), lanes);
      });
    });
}

// Roughly the pixels of the tiles that come next. The products bring them into the cache bit by
// bit, so that the transforms do not wait for memory. That saves narrow layers a quarter.
struct Upcoming {
  template <class Float>
  Upcoming(Images<Float> images, const Tiling& tiling, long first, long count) {
    if (images.channels > kPanel) return;  // A block then uses only a part of each pixel.
    const double per_tile = double(images.size()) / tiling.all.count;
    data = images.data;
    next = (first + tiling.across / 2) * per_tile;
    end = std::min<long>(next + count * per_tile, images.size() - kStep);
  }
  void Fetch() {
    if (next >= end) return;
    UNROLLED for (long i = 0; i < kStep; i += 16) __builtin_prefetch(data + next + i, 0, 2);
    next += kStep;
  }
  static constexpr long kStep = 64;
  const float* data = nullptr;
  long next = 0, end = 0;
};

// The product of two blocks, which either `adds` to the sums or replaces them.
struct Product {
  const Block &left, &right, &sums;
  long rows, depth, channels;
  bool adds;
  Upcoming upcoming[2];
};

// Computes kGroups vectors of each row of one place's product, kRows rows at a time in registers.
template <bool kTransposed, int kGroups>
HOT_LOOP void MultiplyGroups(Product& product, int place, long channel) {
  const Block &left = product.left, &right = product.right, &sums = product.sums;
  const long right_rows = right.rows, sum_rows = sums.rows, depth = product.depth;
  const Vector* weights = right.At(0, channel) + place * right.plane;
  for (long row = 0; row < product.rows; row += kRows) {
    Vector total[kRows][kGroups] = {};
    for (long start = 0; start < depth; start += kLanes) {
      const Vector* corner = kTransposed ? left.At(start, row) : left.At(row, start);
      const float* factors = reinterpret_cast<const float*>(corner + place * left.plane);
      factors += kTransposed ? row % kLanes : 0;
      auto accumulate = [&](long k) {
        if (k % (kLanes / 2) == 0) product.upcoming[k > 0].Fetch();
        UNROLLED for (int i = 0; i < kRows; i++) {
          const float factor = factors[kTransposed ? k * kLanes + i : i * kLanes + k];
          UNROLLED for (int j = 0; j < kGroups; j++)
            total[i][j] += factor * weights[j * right_rows + start + k];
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

// Multiplies `left`, or its transpose, by `right`, at every place.
template <bool kTransposed>
void Multiply(Product&& product) {
  for (int place = 0; place < kPlaces; place++)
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

void Convolve(Images<const float> input, const float* filters, Padding padding,
              Images<float> output, const Parallel& parallel) {
  const Range inputs{0, input.channels}, outputs{0, output.channels};
  const Tiling tiling(output.count, output.height, output.width);
  // With few inputs, a task keeps its U and takes many small blocks of tiles through it. With
  // more, it keeps the M of one large block, and adds up the products of a few inputs at a time.
  const bool is_narrow = inputs.count <= kPanel;
  const long pieces = is_narrow ? 2 * tiling.all.Pieces(512) : tiling.all.Pieces(64);
  const long task_tiles = tiling.PieceSize(pieces);
  const long block_tiles = is_narrow ? 16 : task_tiles;
  const long block_inputs = is_narrow ? inputs.count : kPanel / 2;
  const long panels = outputs.Pieces(kPanel);
  parallel(tiling.all.Pieces(task_tiles) * panels, [&](long task) {
    const Range own = tiling.all.Piece(task / panels, task_tiles);
    const Range panel = outputs.Piece(task % panels, kPanel);
    const Block v(block_tiles, block_inputs), u(block_inputs, panel.count);
    const Block m(block_tiles, panel.count);
    for (long block = 0; block < own.Pieces(block_tiles); block++) {
      const Range tiles = own.Piece(block, block_tiles);
      const Upcoming read(input, tiling, tiles.first + tiles.count, tiles.count);
      const Upcoming filled(output, tiling, tiles.first, is_narrow ? tiles.count : 0);
      for (long piece = 0; piece < inputs.Pieces(block_inputs); piece++) {
        const Range some = inputs.Piece(piece, block_inputs);
        if (block == 0) TransformFilters(filters, {some, panel, inputs.count, outputs.count}, u);
        TransformTiles<6>(input, padding, tiling, tiles, some, v);
        Multiply<false>({v, u, m, tiles.count, some.count, panel.count, piece > 0, {read, filled}});
      }
      TransformOutputs(m, tiling, tiles, panel, output);
    }
  });
}

void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    float* gradient, const Parallel& parallel) {
  const Range inputs{0, input.channels}, outputs{0, upstream.channels};
  const Tiling tiling(upstream.count, upstream.height, upstream.width);
  // A task sums one panel of dU over a part of the tiles. Few panels call for more parts, whose
  // gradients are added in a fixed order.
  constexpr long kTasks = 16, kBlockTiles = 32;
  const long across = outputs.Pieces(kPanel), panels = inputs.Pieces(kPanel) * across;
  const long part_tiles = tiling.PieceSize(std::min(kTasks / panels, tiling.all.Pieces(128)));
  const long parts = tiling.all.Pieces(part_tiles), size = 9 * inputs.count * outputs.count;
  std::vector<float> later_parts((parts - 1) * size);
  parallel(parts * panels, [&](long task) {
    const long part = task / panels;
    const Range own = tiling.all.Piece(part, part_tiles);
    const Range rows = inputs.Piece(task % panels / across, kPanel);
    const Range columns = outputs.Piece(task % across, kPanel);
    const Block v(kBlockTiles, rows.count), dm(kBlockTiles, columns.count);
    const Block du(rows.count, columns.count);
    for (long block = 0; block < own.Pieces(kBlockTiles); block++) {
      const Range tiles = own.Piece(block, kBlockTiles);
      const Upcoming left(input, tiling, tiles.first + tiles.count, tiles.count);
      const Upcoming right(upstream, tiling, tiles.first + tiles.count, tiles.count);
      TransformTiles<6>(input, padding, tiling, tiles, rows, v);
      TransformTiles<4>(upstream, {0, 0}, tiling, tiles, columns, dm);
      Multiply<true>({v, dm, du, rows.count, tiles.count, columns.count, block > 0, {left, right}});
    }
    float* to = part ? &later_parts[(part - 1) * size] : gradient;
    TransformFilterGradient(du, {rows, columns, inputs.count, outputs.count}, to);
  });
  for (long part = 1; part < parts; part++)
    for (long i = 0; i < size; i++) gradient[i] += later_parts[(part - 1) * size + i];
}

}  // namespace zoo
