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
#include "blocks.h"

namespace zoo::winograd {
namespace {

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

constexpr long kNarrow = 64;  // Layers with more channels gain from fetching each tile ahead.

// The most channels in a block. Blocks of 128 overflow a core's own cache, which pays only where
// the shared cache is as fast as AMD's. No other maker's processors have SSE4a.
#if defined(__SSE4A__)
constexpr long kPanel = 128;
#else
constexpr long kPanel = 64;
#endif

// These reach the 6x6 places of one row and one vector of channels.
auto Reader(const Block& block, long row, long channel) {
  return [at = block.At(row, channel), step = block.plane](int y, int x) {
    return at[(6 * y + x) * step];
  };
}

auto Writer(const Block& block, long row, long channel) {
  return [at = block.At(row, channel), step = block.plane](int y, int x, Vector value) {
    at[(6 * y + x) * step] = value;
  };
}

// The first output pixel of a tile.
struct Corner {
  long image, top, left;
};

// Numbers the tiles of an output, image by image and row by row. They overhang its edges evenly.
//
// In the table At, place 0 reaches only a tile's first output, and place 5 only its last. So tiles
// that overhang need fewer products, by a sixth on a map of 7x7 or 14x14. Products can only be
// skipped for kLanes tiles together, so groups of that many small images take turns at each tile.
struct Tiling {
  Tiling(long images, long height, long width)
      : height(height), width(width), down(DivideUp(height, 4)), across(DivideUp(width, 4)),
        all{0, images * down * across} {
    const bool gains = down * across <= 16 && (height % 4 || width % 4);
    grouped = gains ? images / kLanes * kLanes * down * across : 0;
  }

  Corner CornerOf(long tile) const {
    const long turns = tile < grouped ? kLanes : 1, position = tile / turns % (down * across);
    return {tile / turns / (down * across) * turns + tile % turns,
            position / across * 4 - (4 * down - height) / 2,
            position % across * 4 - (4 * across - width) / 2};
  }

  std::vector<Places> Needless(Range tiles) const {
    std::vector<Places> needless;
    const long end = std::min(grouped, tiles.first + tiles.count);
    for (long tile = tiles.first; tile < end; tile += kLanes) {
      const auto [image, top, left] = CornerOf(tile);
      Places& places = needless.emplace_back();
      for (int y = 0; y < 6; y++)
        for (int x = 0; x < 6; x++)
          places[6 * y + x] = (y == 0 && top < 0) || (y == 5 && top + 4 > height) ||
                              (x == 0 && left < 0) || (x == 5 && left + 4 > width);
    }
    return needless;
  }

  // Points to each pixel of a tile at channel `first`, or to `outside` if the image lacks it.
  template <int kSide, class Float>
  void Locate(Corner corner, Images<Float> images, Padding padding, long first, Float* outside,
              Float* (&pixels)[kSide][kSide]) const {
    const long image = corner.image;
    const long top = corner.top - padding.top, left = corner.left - padding.left;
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

  const long height, width, down, across;
  const Range all;
  long grouped;  // the number of tiles in whole groups
};

// Computes V with the table Bt, or dM with A. It fills whole multiples of kRows rows.
template <int kSide>
HOT_LOOP void TransformTiles(Images<const float> images, Padding padding, const Tiling& tiling,
                             Range tiles, Range channels, const Block& block) {
  static constexpr float kZeros[kPanel] = {};
  // Only the last images have no more pixels behind them for a whole vector to run into.
  const long last_images = DivideUp(kLanes, std::max(1L, images.size() / images.count));
  const float *pixels[kSide][kSide], *next[4][4];
  for (long row = 0; row < tiles.Pieces(kRows) * kRows; row++) {
    const Corner tile = tiling.CornerOf(tiles.first + row);
    if (images.channels > kNarrow) {
      const Corner following = tiling.CornerOf(tiles.first + row + 1);
      tiling.Locate(following, images, {0, 0}, channels.first, +kZeros, next);
      for (long channel = 0; channel < channels.count; channel += kCacheLine)
        UNROLLED for (int i = 0; i < 16; i++) Prefetch(next[i / 4][i % 4] + channel);
    }
    tiling.Locate(tile, images, padding, channels.first, +kZeros, pixels);
    const bool is_last = tile.image >= images.count - last_images;
    const long readable = is_last ? channels.count : channels.Pieces(kLanes) * kLanes;
    ForEachVector(readable, [&](long channel, long lanes) {
      auto read = [&](int y, int x) { return Load(pixels[y][x] + channel, lanes); };
      if constexpr (kSide == 6) Transform(Bt, read, Writer(block, row, channel));
      if constexpr (kSide == 4) Transform(A, read, Writer(block, row, channel));
    });
  }
}

// Computes Y, and writes it into the output.
HOT_LOOP void TransformOutputs(const Block& m, const Tiling& tiling, Range tiles, Range channels,
                               Images<float> output) {
  float *pixels[4][4], discarded[kPanel];
  for (long row = 0; row < tiles.count; row++) {
    const Corner tile = tiling.CornerOf(tiles.first + row);
    tiling.Locate(tile, output, {0, 0}, channels.first, +discarded, pixels);
    ForEachVector(channels.count, [&](long channel, long lanes) {
      auto write = [&](int y, int x, Vector value) { Store(value, pixels[y][x] + channel, lanes); };
      Transform(At, Reader(m, row, channel), write);
    });
  }
}

// Computes U, with a row for each input.
HOT_LOOP void TransformFilters(Filters<const float> g, Range inputs, Range outputs,
                               const Block& u) {
  for (long row = 0; row < inputs.count; row++)
    ForEachVector(outputs.count, [&](long channel, long lanes) {
      auto read = [&](int y, int x) {
        const float* from = g.At(3 * y + x, inputs.first + row, outputs.first + channel);
        Prefetch(from + 3 * g.outputs);
        return Load(from, lanes);
      };
      Transform(G, read, Writer(u, row, channel));
    });
}

// Transposes a square of values, by interleaving its two halves again and again.
HOT_LOOP void Transpose(float (&square)[kLanes * kLanes]) {
  constexpr int kHalf = kLanes * kLanes / 2;
  UNROLLED for (int done = 1; done < kLanes; done *= 2) {
    float mixed[2 * kHalf];
    for (int i = 0; i < kHalf; i++) mixed[2 * i] = square[i], mixed[2 * i + 1] = square[kHalf + i];
    UNROLLED for (int i = 0; i < 2 * kHalf; i += kLanes) Store(Load(mixed + i), square + i);
  }
}

// Computes the U of turned filters, whose inputs are the outputs of g.
HOT_LOOP void TransformTurned(Filters<const float> g, Range inputs, Range outputs, const Block& u) {
  alignas(Vector) float squares[9][kLanes * kLanes] = {};
  for (long channel = 0; channel < outputs.count; channel += kLanes)
    ForEachVector(inputs.count, [&](long first_row, long rows) {
      for (int tap = 0; tap < 9; tap++) {
        for (long i = 0; i < std::min<long>(kLanes, outputs.count - channel); i++) {
          const float* from = g.At(8 - tap, outputs.first + channel + i, inputs.first + first_row);
          Prefetch(from + kLanes * g.outputs);
          Store(Load(from, rows), squares[tap] + i * kLanes);
        }
        Transpose(squares[tap]);
      }
      for (long row = 0; row < rows; row++) {
        auto read = [&](int y, int x) { return Load(squares[3 * y + x] + row * kLanes); };
        Transform(G, read, Writer(u, first_row + row, channel));
      }
    });
}

HOT_LOOP void TransformFilterGradient(const Block& du, Range inputs, Range outputs,
                                      Filters<float> dg) {
  for (long row = 0; row < inputs.count; row++)
    ForEachVector(outputs.count, [&](long channel, long lanes) {
      Transform(Gt, Reader(du, row, channel), [&](int y, int x, Vector value) {
        Store(value, dg.At(3 * y + x, inputs.first + row, outputs.first + channel), lanes);
      });
    });
}

// Returns roughly the pixels of some tiles, or none if a block uses only a part of each pixel.
template <class Float>
Upcoming PixelsOf(Images<Float> images, const Tiling& tiling, long first, long count) {
  const double per_tile = images.channels > kPanel ? 0 : double(images.size()) / tiling.all.count;
  const auto at = [&](long tile) {
    return images.data + std::min<long>((tile + tiling.across / 2) * per_tile, images.size());
  };
  return {at(first), at(first + count)};
}

}  // namespace

void Convolve(Images<const float> input, Filters<const float> filters, bool turned, Padding padding,
              Images<float> output, const Parallel& parallel) {
  const Range inputs{0, input.channels}, outputs{0, output.channels};
  const Tiling tiling(output.count, output.height, output.width);
  // With few inputs, a task keeps its U and takes many small blocks of tiles through it. With
  // more, it keeps the M of one large block, and adds up the products of a few inputs at a time.
  const bool is_narrow = inputs.count <= kPanel;
  const long pairs = tiling.all.Pieces(is_narrow ? 512 : 128);  // An odd task idles other cores.
  const long task_tiles = PieceSize(tiling.all, is_narrow || tiling.all.count > 64 ? 2 * pairs : 1);
  const long block_tiles = is_narrow ? 16 : task_tiles;
  const long block_inputs = is_narrow ? inputs.count : kPanel / 2;
  const long panels = outputs.Pieces(kPanel);
  parallel(tiling.all.Pieces(task_tiles) * panels, [&](long task) {
    const Range own = tiling.all.Piece(task / panels, task_tiles);
    const Range panel = outputs.Piece(task % panels, kPanel);
    const Block v(block_tiles, block_inputs, kPlaces), u(block_inputs, panel.count, kPlaces);
    const Block m(block_tiles, panel.count, kPlaces);
    for (long block = 0; block < own.Pieces(block_tiles); block++) {
      const Range tiles = own.Piece(block, block_tiles);
      const Upcoming read = PixelsOf(input, tiling, tiles.first + tiles.count, tiles.count);
      const Upcoming filled = PixelsOf(output, tiling, tiles.first, is_narrow ? tiles.count : 0);
      for (long piece = 0; piece < inputs.Pieces(block_inputs); piece++) {
        const Range some = inputs.Piece(piece, block_inputs);
        if (block == 0) (turned ? TransformTurned : TransformFilters)(filters, some, panel, u);
        TransformTiles<6>(input, padding, tiling, tiles, some, v);
        Multiply({v, u, m, tiles.count, some.count, panel.count, piece > 0, {read, filled},
                  tiling.Needless(tiles)});
      }
      TransformOutputs(m, tiling, tiles, panel, output);
    }
  });
}

void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    Filters<float> gradient, const Parallel& parallel) {
  const Range inputs{0, input.channels}, outputs{0, upstream.channels};
  const Tiling tiling(upstream.count, upstream.height, upstream.width);
  // A task sums one panel of dU over a part of the tiles. Few panels call for more parts.
  constexpr long kTasks = 16;
  const long block_tiles = std::min(inputs.count, kPanel) > kNarrow ? 64 : 32;
  const long across = outputs.Pieces(kPanel), panels = inputs.Pieces(kPanel) * across;
  const long part_tiles = PieceSize(tiling.all, std::min(kTasks / panels, tiling.all.Pieces(128)));
  const PartialSums parts(gradient, tiling.all.Pieces(part_tiles));
  parallel(parts.count * panels, [&](long task) {
    const long part = task / panels;
    const Range own = tiling.all.Piece(part, part_tiles);
    const Range rows = inputs.Piece(task % panels / across, kPanel);
    const Range columns = outputs.Piece(task % across, kPanel);
    const Block v(block_tiles, rows.count, kPlaces), dm(block_tiles, columns.count, kPlaces);
    const Block du(rows.count, columns.count, kPlaces);
    for (long block = 0; block < own.Pieces(block_tiles); block++) {
      const Range tiles = own.Piece(block, block_tiles);
      const Upcoming left = PixelsOf(input, tiling, tiles.first + tiles.count, tiles.count);
      const Upcoming right = PixelsOf(upstream, tiling, tiles.first + tiles.count, tiles.count);
      TransformTiles<6>(input, padding, tiling, tiles, rows, v);
      TransformTiles<4>(upstream, {0, 0}, tiling, tiles, columns, dm);
      MultiplyTransposed({v, dm, du, rows.count, tiles.count, columns.count, block > 0,
                          {left, right}, tiling.Needless(tiles)});
    }
    TransformFilterGradient(du, rows, columns, parts.Part(part));
  });
  parts.AddUp(parallel);
}

}  // namespace zoo::winograd
