// The gradient of filters of any size and stride, as one matrix product over the output's pixels.
// Each pixel has a row in both matrices. On the left, that is the input's channels under each tap
// of the filter. On the right, it is the gradient of the pixel. A task copies one block of each
// after another, and multiplies them.
//
// oneDNN is as fast or faster for such a convolution itself, and for the gradient of its input.
#include "blocks.h"

namespace zoo::direct {
namespace {

constexpr long kPanel = 256;  // the most columns in a block

// Taps that slide over images, `width` to a row, and stop `down` times `across` on each.
struct Window {
  Images<const float> images;
  Padding padding;
  long width, stride, down, across;
};

// The columns of a block: some channels under each of some taps.
struct Columns {
  Range taps, channels;
  long Count() const { return taps.count * channels.count; }
};

// Cuts all columns into panels, each of which matches consecutive rows of the stored filters.
std::vector<Columns> Panels(Range taps, Range channels) {
  const long together = DivideUp(taps.count, taps.Pieces(std::max(1L, kPanel / channels.count)));
  std::vector<Columns> panels;
  for (long i = 0; i < taps.Pieces(together); i++)
    for (long j = 0; j < channels.Pieces(kPanel); j++)
      panels.push_back({taps.Piece(i, together), channels.Piece(j, kPanel)});
  return panels;
}

// Where a block's values lie in the images: a run of channels for each tap and each stop.
class Runs {
 public:
  Runs(const Window& window, Range stops, Columns columns)
      : rows_(stops.Pieces(kRows) * kRows), length_(columns.channels.count),
        starts_(columns.taps.count * rows_, kZeros) {
    const auto [images, padding, width, stride, down, across] = window;
    for (long tap = 0; tap < columns.taps.count; tap++) {
      const long top = (columns.taps.first + tap) / width - padding.top;
      const long left = (columns.taps.first + tap) % width - padding.left;
      long image = stops.first / across / down;
      long i = stops.first / across % down, j = stops.first % across;
      for (long row = 0; row < stops.count; row++) {
        const long y = top + i * stride, x = left + j * stride;
        const long offset = ((image * images.height + y) * images.width + x) * images.channels;
        if (0 <= y && y < images.height && 0 <= x && x < images.width)
          starts_[tap * rows_ + row] = images.data + offset + columns.channels.first;
        if (++j == across) j = 0, i++;
        if (i == down) i = 0, image++;
      }
    }
  }

  HOT_LOOP void CopyTo(const Block& block) const {
    for (long first = 0; first < long(starts_.size()); first += kRows) {
      Vector* to = block.At(first % rows_, first / rows_ * length_);
      const float* from[kRows];
      std::copy_n(&starts_[first], kRows, from);
      for (long channel = 0; channel < length_; channel += kLanes, to += block.rows)
        UNROLLED for (int i = 0; i < kRows; i++) to[i] = Load(from[i] + channel);
    }
  }

  Upcoming Ahead() const { return {{}, {}, starts_.data(), long(starts_.size()), length_}; }

 private:
  static constexpr float kZeros[kPanel] = {};
  long rows_, length_;
  std::vector<const float*> starts_;
};

}  // namespace

void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    long stride, Filters<float> gradient, const Parallel& parallel) {
  const long down = upstream.height, across = upstream.width;
  const Window filter{input, padding, gradient.width, stride, down, across};
  const Window pixel{upstream, {0, 0}, 1, 1, down, across};
  const auto lefts = Panels({0, gradient.height * gradient.width}, {0, input.channels});
  const auto rights = Panels({0, 1}, {0, upstream.channels});
  // A task sums one pair of panels over a part of the pixels. Few pairs call for more parts.
  constexpr long kTasks = 16, kPartPixels = 1024, kBlockPixels = 128;
  const Range all{0, upstream.count * down * across};
  const long pairs = lefts.size() * rights.size();
  const long part_pixels = PieceSize(all, std::min(kTasks / pairs, all.count / kPartPixels));
  const PartialSums parts(gradient, all.Pieces(part_pixels));
  parallel(parts.count * pairs, [&](long task) {
    const Range own = all.Piece(task / pairs, part_pixels);
    const Columns inputs = lefts[task % lefts.size()];
    const Columns outputs = rights[task % pairs / lefts.size()];
    const long size = PieceSize(own, own.Pieces(kBlockPixels));
    const Block left(size, inputs.Count()), right(size, outputs.Count());
    const Block sums(inputs.Count(), outputs.Count());
    Runs patches(filter, own.Piece(0, size), inputs), slopes(pixel, own.Piece(0, size), outputs);
    for (long block = 0; block < own.Pieces(size); block++) {
      patches.CopyTo(left);
      slopes.CopyTo(right);
      patches = {filter, own.Piece(block + 1, size), inputs};
      slopes = {pixel, own.Piece(block + 1, size), outputs};
      MultiplyTransposed({left, right, sums, inputs.Count(), own.Piece(block, size).count,
                          outputs.Count(), block > 0, {patches.Ahead(), slopes.Ahead()}});
    }
    const Filters<float> part = parts.Part(task / pairs);
    float* to = part.At(inputs.taps.first, inputs.channels.first, outputs.channels.first);
    for (long row = 0; row < inputs.Count(); row++, to += part.outputs)
      for (long channel = 0; channel < outputs.Count(); channel += kLanes)
        Store(*sums.At(row, channel), to + channel);
  });
  parts.AddUp(parallel);
}

}  // namespace zoo::direct
