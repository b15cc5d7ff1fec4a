// The arithmetic of the CPU kernels. It knows nothing of TensorFlow, which ops.cc connects it to.
// Images are float32 with channels last. No result depends on the number of threads.
#pragma once

#include <algorithm>
#include <functional>

namespace zoo {

// Calls a task with each number below a count, on any threads, and waits for all of them.
using Parallel = std::function<void(long count, const std::function<void(long)>& task)>;

template <class Float>
struct Images {
  Float* data;
  long count, height, width, channels;
  long size() const { return count * height * width * channels; }
};

// The zeros above and to the left of an image. The output's size implies those on the other sides.
struct Padding {
  long top, left;
};

// How filters move over an image.
struct Stepping {
  Padding padding;
  long stride;
};
constexpr Stepping kEveryPixel{{0, 0}, 1};

template <class Float>
struct Filters {
  Float* data;
  long height, width, inputs, outputs;
  long size() const { return height * width * inputs * outputs; }
};

// Winograd's algorithm takes any number of channels. All other filters need a multiple of this.
constexpr long kChannelMultiple = 16;
constexpr bool SuitsWinograd(long height, long width, long stride) {
  return height == 3 && width == 3 && stride == 1;
}

void Convolve(Images<const float> input, Filters<const float> filters, Stepping stepping,
              Images<float> output, const Parallel& parallel);

// These compute its two gradients from that of its output, which is `upstream`.
void InputGradient(Images<const float> upstream, Filters<const float> filters, Stepping stepping,
                   Images<float> gradient, const Parallel& parallel);
void FilterGradient(Images<const float> input, Images<const float> upstream, Stepping stepping,
                    Filters<float> gradient, const Parallel& parallel);

namespace winograd {
void Convolve(Images<const float> input, const float* filters, Padding padding,
              Images<float> output, const Parallel& parallel);
void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    Filters<float> gradient, const Parallel& parallel);
}  // namespace winograd

namespace direct {
// It writes only those pixels of the output on which `placing` stops a 1x1 filter.
void Convolve(Images<const float> input, Filters<const float> filters, Stepping stepping,
              Images<float> output, Stepping placing, const Parallel& parallel);
void FilterGradient(Images<const float> input, Images<const float> upstream, Stepping stepping,
                    Filters<float> gradient, const Parallel& parallel);
}  // namespace direct

// Batch norm: y = relu(scale * (x - mean) / sqrt(variance + epsilon) + offset + shortcut). The ReLU
// and the shortcut are optional. The pointers have a value for each channel.
struct Normalization {
  Images<const float> x;
  const float *scale, *offset, *mean, *variance;
  float epsilon;
  bool has_relu;
};

// Computes the mean and the biased variance of each channel.
void Moments(Images<const float> x, float* mean, float* variance, const Parallel& parallel);

// Computes y. The shortcut may be null.
void Normalize(const Normalization& norm, const float* shortcut, float* y,
               const Parallel& parallel);

struct NormalizationGradients {
  float *x, *scale, *offset;
  float* shortcut;  // It may be `x` if there was no shortcut.
};

// Computes the gradients from that of y, which is `upstream` plus `more_upstream` unless that is
// null. The statistics must be those of x. It needs `y` only if there was a shortcut.
void NormalizeBackward(const Normalization& norm, const float* y, const float* upstream,
                       const float* more_upstream, NormalizationGradients gradients,
                       const Parallel& parallel);

constexpr long DivideUp(long value, long divisor) { return (value + divisor - 1) / divisor; }

// Consecutive tiles, pixels or channels.
struct Range {
  long first, count;
  long Pieces(long size) const { return DivideUp(count, size); }
  Range Piece(long index, long size) const {
    return {first + index * size, std::clamp(count - index * size, 0L, size)};
  }
};

}  // namespace zoo
