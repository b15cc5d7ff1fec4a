// A convolution of any size and stride as one matrix product. The left matrix has a row for each
// output pixel, with the input's channels under each tap of the filter. The right matrix is the
// filters as they are stored. A task copies one block of each after another, and multiplies them.
#include "blocks.h"

namespace zoo::direct {
namespace {

constexpr long kPanel = 256;  // the most channels in a block

// A rectangle of taps that slides over images, and stops `down` times `across` on each.
template <class Float>
struct Window {
  Images<Float> images;
  long height, width;
  Stepping stepping;
  long down, across;
  Range Stops() const { return {0, images.count * down * across}; }
};

// The columns of a block: some channels under each of some taps.
struct Columns {
  Range taps, channels;
  long Count() const { return taps.count * channels.count; }
};

// Cuts all columns into pieces of at most `size`. Each matches consecutive rows of the filters.
std::vector<Columns> Cut(const Window<const float>& window, long size) {
  const Range taps{0, window.height * window.width}, channels{0, window.images.channels};
  if (!taps.count) return {Columns{}};  // whose product is zero
  const long together = DivideUp(taps.count, taps.Pieces(std::max(1L, size / channels.count)));
  std::vector<Columns> pieces;
  for (long i = 0; i < taps.Pieces(together); i++)
    for (long j = 0; j < channels.Pieces(size); j++)
      pieces.push_back({taps.Piece(i, together), channels.Piece(j, size)});
  return pieces;
}

// Where a block's values lie in images: a run of channels for each tap and each stop.
template <class Float>
class Runs {
 public:
  Runs(const Window<Float>& window, Range stops, Columns columns)
      : rows_(stops.Pieces(kRows) * kRows), length_(columns.channels.count),
        starts_(columns.taps.count * rows_, outside_) {
    const auto [images, height, width, stepping, down, across] = window;
    for (long tap = 0; tap < columns.taps.count; tap++) {
      const long top = (columns.taps.first + tap) / width - stepping.padding.top;
      const long left = (columns.taps.first + tap) % width - stepping.padding.left;
      long image = stops.first / across / down;
      long i = stops.first / across % down, j = stops.first % across;
      for (long row = 0; row < stops.count; row++) {
        const long y = top + i * stepping.stride, x = left + j * stepping.stride;
        const long offset = ((image * images.height + y) * images.width + x) * images.channels;
        if (0 <= y && y < images.height && 0 <= x && x < images.width)
          starts_[tap * rows_ + row] = images.data + offset + columns.channels.first;
        if (++j == across) j = 0, i++;
        if (i == down) i = 0, image++;
      }
    }
  }

  void Gather(const Block& to) const {
    ForEach(to, [](Vector& vector, Float* values) { vector = Load(values); });
  }
  void Scatter(const Block& from) const {
    ForEach(from, [](Vector vector, Float* values) { Store(vector, values); });
  }
  Upcoming Ahead() const { return {{}, {}, starts_.data(), long(starts_.size()), length_}; }

 private:
  template <class Copy>
  HOT_LOOP void ForEach(const Block& block, Copy copy) const {
    for (long first = 0; first < long(starts_.size()); first += kRows) {
      Vector* vectors = block.At(first % rows_, first / rows_ * length_);
      Float* starts[kRows];
      std::copy_n(&starts_[first], kRows, starts);
      for (long channel = 0; channel < length_; channel += kLanes, vectors += block.rows)
        UNROLLED for (int i = 0; i < kRows; i++) copy(vectors[i], starts[i] + channel);
    }
  }

  // The zeros that are read outside the images, or the place for what is written there.
  static inline thread_local Float outside_[kPanel] = {};
  long rows_, length_;
  std::vector<Float*> starts_;
};

// Returns some outputs of the filters' rows that these columns of the left matrix meet.
template <class Float>
Runs<Float> FilterRuns(Filters<Float> filters, Columns columns, Range outputs) {
  const Images<Float> rows{filters.data, filters.size() / filters.outputs, 1, 1, filters.outputs};
  const long first = columns.taps.first * filters.inputs + columns.channels.first;
  return {{rows, 1, 1, kEveryPixel, 1, 1}, {first, columns.Count()}, {{0, 1}, outputs}};
}

}  // namespace

void Convolve(Images<const float> input, Filters<const float> filters, Stepping stepping,
              Images<float> output, Stepping placing, const Parallel& parallel) {
  const long down = DivideUp(output.height + placing.padding.top, placing.stride);
  const long across = DivideUp(output.width + placing.padding.left, placing.stride);
  const Window<const float> read{input, filters.height, filters.width, stepping, down, across};
  const Window<float> written{output, 1, 1, placing, down, across};
  const Range pixels = read.Stops(), outputs{0, output.channels};
  // A task has one panel of outputs. For each of its blocks of pixels, it sums over all columns.
  constexpr long kTasks = 32, kBlockPixels = 200, kBlockColumns = 128;
  const auto pieces = Cut(read, kBlockColumns);
  const long panels = outputs.Pieces(kPanel), count = pieces.size(), depth = pieces[0].Count();
  const long block_pixels = PieceSize(pixels, pixels.Pieces(kBlockPixels));
  const long task_pixels = block_pixels * (1 + pixels.count / block_pixels * panels / kTasks);
  parallel(pixels.Pieces(task_pixels) * panels, [&](long task) {
    const Range own = pixels.Piece(task / panels, task_pixels);
    const Range panel = outputs.Piece(task % panels, kPanel);
    const Block left(block_pixels, depth), right(depth, panel.count);
    const Block sums(block_pixels, panel.count);
    Runs patches(read, own.Piece(0, block_pixels), pieces[0]);
    Runs weights = FilterRuns(filters, pieces[0], panel);
    for (long block = 0; block < own.Pieces(block_pixels); block++) {
      const Range rows = own.Piece(block, block_pixels);
      const Runs results(written, rows, {{0, 1}, panel});
      for (long piece = 0; piece < count; piece++) {
        patches.Gather(left);
        if (count > 1 || block == 0) weights.Gather(right);
        const long next = (piece + 1) % count;
        patches = {read, next ? rows : own.Piece(block + 1, block_pixels), pieces[next]};
        if (count > 1) weights = FilterRuns(filters, pieces[next], panel);
        Multiply({left, right, sums, rows.count, pieces[piece].Count(), panel.count, piece > 0,
                  {patches.Ahead(), next ? weights.Ahead() : results.Ahead()}});
      }
      results.Scatter(sums);
    }
  });
}

void FilterGradient(Images<const float> input, Images<const float> upstream, Stepping stepping,
                    Filters<float> gradient, const Parallel& parallel) {
  const long down = upstream.height, across = upstream.width;
  const Window<const float> read{input, gradient.height, gradient.width, stepping, down, across};
  const Window<const float> each{upstream, 1, 1, kEveryPixel, down, across};
  const Range pixels = read.Stops(), outputs{0, upstream.channels};
  // A task sums one panel of the gradient over a part of the pixels. Few panels call for more parts.
  constexpr long kTasks = 16, kBlockPixels = 128;
  const auto pieces = Cut(read, kPanel);
  const long panels = pieces.size() * outputs.Pieces(kPanel);
  const long part_pixels = PieceSize(pixels, std::min(kTasks / panels, pixels.count / 1024));
  const PartialSums parts(gradient, pixels.Pieces(part_pixels));
  parallel(parts.count * panels, [&](long task) {
    const Range own = pixels.Piece(task / panels, part_pixels);
    const Columns inputs = pieces[task % pieces.size()];
    const Columns panel{{0, 1}, outputs.Piece(task % panels / pieces.size(), kPanel)};
    const long size = PieceSize(own, own.Pieces(kBlockPixels));
    const Block left(size, inputs.Count()), right(size, panel.Count());
    const Block sums(inputs.Count(), panel.Count());
    Runs patches(read, own.Piece(0, size), inputs), slopes(each, own.Piece(0, size), panel);
    for (long block = 0; block < own.Pieces(size); block++) {
      patches.Gather(left);
      slopes.Gather(right);
      patches = {read, own.Piece(block + 1, size), inputs};
      slopes = {each, own.Piece(block + 1, size), panel};
      MultiplyTransposed({left, right, sums, inputs.Count(), own.Piece(block, size).count,
                          panel.Count(), block > 0, {patches.Ahead(), slopes.Ahead()}});
    }
    FilterRuns(parts.Part(task / panels), inputs, panel.channels).Scatter(sums);
  });
  parts.AddUp(parallel);
}

}  // namespace zoo::direct
