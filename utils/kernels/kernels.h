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

template <class Float>
struct Filters {
  Float* data;
  long height, width, inputs, outputs;
  long size() const { return height * width * inputs * outputs; }
  Float* At(long tap, long input, long output) const {
    return data + (tap * inputs + input) * outputs + output;
  }
};

// These take 3x3 filters at a stride of 1. `upstream` is the gradient of a convolution's output.
namespace winograd {
// Filters that are `turned` by 180 degrees, with their inputs and outputs swapped, convolve
// `upstream` into the gradient of the input.
void Convolve(Images<const float> input, Filters<const float> filters, bool turned, Padding padding,
              Images<float> output, const Parallel& parallel);
void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    Filters<float> gradient, const Parallel& parallel);
}  // namespace winograd

// This takes any filters whose inputs and outputs are multiples of 16.
namespace direct {
void FilterGradient(Images<const float> input, Images<const float> upstream, Padding padding,
                    long stride, Filters<float> gradient, const Parallel& parallel);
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
