// Batch norm together with the residual sum and the ReLU that follow it. Each of these alone waits
// for memory, so the time goes by how often a tensor is read and written.
#include <array>
#include <cmath>
#include <vector>

#include "kernels.h"

#define VECTORIZED _Pragma("omp simd")

namespace zoo {
namespace {

// Walks over images in lines of several pixels, which are long enough for a vectorized loop however
// few the channels are. A function gets the index of a value in the images, and that in its line.
class Lines {
 public:
  Lines(Images<const float> x, const Parallel& parallel)
      : all_{0, x.size()}, channels_(x.channels), width_(DivideUp(256, channels_) * channels_),
        task_size_(width_ * std::max(64L, DivideUp(all_.Pieces(width_), 32))),
        parallel_(parallel) {}

  // Returns a line that has `value(channel)` in each pixel.
  template <class Value>
  std::vector<float> Of(Value value) const {
    std::vector<float> line(width_);
    for (long i = 0; i < width_; i++) line[i] = i < channels_ ? value(i) : line[i - channels_];
    return line;
  }

  template <class Visit>
  void ForEach(Visit visit) const {
    parallel_(all_.Pieces(task_size_), [&](long task) { Walk(task, visit); });
  }

  // Returns each channel's means of the two sums that `terms` adds to, in a fixed order.
  template <class Terms>
  std::vector<std::array<double, 2>> Means(Terms terms) const {
    const long tasks = all_.Pieces(task_size_);
    std::vector<float> sums(tasks * 2 * width_);
    parallel_(tasks, [&](long task) {
      float *first = &sums[task * 2 * width_], *second = first + width_;
      Walk(task, [=](long i, long j) { terms(i, j, first[j], second[j]); });
    });
    std::vector<std::array<double, 2>> means(channels_);
    const double share = double(channels_) / all_.count;
    for (long line = 0; line < 2 * tasks; line++)
      for (long pixel = line * width_; pixel < (line + 1) * width_; pixel += channels_)
        for (long i = 0; i < channels_; i++) means[i][line % 2] += share * sums[pixel + i];
    return means;
  }

 private:
  template <class Visit>
  void Walk(long task, Visit visit) const {
    const Range own = all_.Piece(task, task_size_);
    for (long index = 0; index < own.Pieces(width_); index++) {
      const long first = own.Piece(index, width_).first, count = own.Piece(index, width_).count;
      VECTORIZED for (long j = 0; j < count; j++) visit(first + j, j);
    }
  }

  const Range all_;
  const long channels_, width_, task_size_;
  const Parallel& parallel_;
};

float Deviation(const Normalization& norm, long channel) {
  return std::sqrt(norm.variance[channel] + norm.epsilon);
}

// The lines from which (x - centre) * factor + offset is the normalized value.
struct Affine {
  Affine(const Lines& lines, const Normalization& norm)
      : centre(lines.Of([&](long i) { return norm.mean[i]; })),
        factor(lines.Of([&](long i) { return norm.scale[i] / Deviation(norm, i); })),
        offset(lines.Of([&](long i) { return norm.offset[i]; })) {}
  auto Function(const float* x) const {
    return [x, c = centre.data(), f = factor.data(), o = offset.data()](long i, long j) {
      return (x[i] - c[j]) * f[j] + o[j];
    };
  }
  const std::vector<float> centre, factor, offset;
};

}  // namespace

void Moments(Images<const float> x, float* mean, float* variance, const Parallel& parallel) {
  // Distances from one of the pixels give the variance in one pass, even beside a large mean.
  const Lines lines(x, parallel);
  const float* middle = x.data + (x.height / 2 * x.width + x.width / 2) * x.channels;
  const auto line = lines.Of([&](long i) { return middle[i]; });
  const float *origin = line.data(), *values = x.data;
  const auto means = lines.Means([=](long i, long j, float& sum, float& squares) {
    const float distance = values[i] - origin[j];
    sum += distance;
    squares += distance * distance;
  });
  for (long i = 0; i < x.channels; i++) {
    mean[i] = origin[i] + means[i][0];
    variance[i] = std::max(means[i][1] - means[i][0] * means[i][0], 0.0);
  }
}

void Normalize(const Normalization& norm, const float* shortcut, float* y,
               const Parallel& parallel) {
  const Lines lines(norm.x, parallel);
  const Affine affine(lines, norm);
  const auto normalized = affine.Function(norm.x.data);
  const float floor = norm.has_relu ? 0 : -INFINITY;
  lines.ForEach([=](long i, long j) {
    const float value = shortcut ? normalized(i, j) + shortcut[i] : normalized(i, j);
    y[i] = value < floor ? floor : value;
  });
}

void NormalizeBackward(const Normalization& norm, const float* y, const float* upstream,
                       const float* more_upstream, NormalizationGradients gradients,
                       const Parallel& parallel) {
  const Lines lines(norm.x, parallel);
  const Affine affine(lines, norm);
  const float *x = norm.x.data, *centre = affine.centre.data(), *factor = affine.factor.data();
  const auto normalized = affine.Function(x);
  const float floor = norm.has_relu ? 0 : -INFINITY;
  float *before_relu = gradients.shortcut, *of_x = gradients.x;
  const auto means = lines.Means([=](long i, long j, float& sum, float& products) {
    const float given = more_upstream ? upstream[i] + more_upstream[i] : upstream[i];
    const float passed = (y ? y[i] : normalized(i, j)) <= floor ? 0 : given;
    sum += passed;
    products += passed * (x[i] - centre[j]);
    before_relu[i] = passed;
  });
  const long pixels = norm.x.size() / norm.x.channels;
  for (long i = 0; i < norm.x.channels; i++) {
    gradients.offset[i] = pixels * means[i][0];
    gradients.scale[i] = pixels * means[i][1] / Deviation(norm, i);
  }
  const auto level = lines.Of([&](long i) { return means[i][0]; });
  const auto slope = lines.Of([&](long i) { return means[i][1] / pow(Deviation(norm, i), 2); });
  lines.ForEach([=, level = level.data(), slope = slope.data()](long i, long j) {
    of_x[i] = factor[j] * (before_relu[i] - level[j] - (x[i] - centre[j]) * slope[j]);
  });
}

}  // namespace zoo
