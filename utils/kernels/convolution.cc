// Chooses a convolution's algorithm, and makes the gradient of its input a convolution too.
#include "blocks.h"

namespace zoo {
namespace {

// Transposes a square of kLanes values a side, by interleaving its halves again and again.
HOT_LOOP void TransposeSquare(const float* from, long from_step, float* to, long to_step) {
  constexpr int kHalf = kLanes * kLanes / 2;
  float squares[2][2 * kHalf], *square = squares[0], *next = squares[1];
  UNROLLED for (int i = 0; i < kLanes; i++) {
    Prefetch(from + i * from_step + 2 * kCacheLine);
    Store(Load(from + i * from_step), square + i * kLanes);
  }
  UNROLLED for (int done = 1; done < kLanes; done *= 2, std::swap(square, next))
    for (int i = 0; i < kHalf; i++) next[2 * i] = square[i], next[2 * i + 1] = square[kHalf + i];
  UNROLLED for (int i = 0; i < kLanes; i++) {
    Prefetch(to + (i + 2 * kLanes) * to_step);
    Store(Load(square + i * kLanes), to + i * to_step);
  }
}

// Turns filters by 180 degrees and swaps their inputs and outputs. It takes every `stride`th tap,
// from (top, left) on.
void Turn(Filters<const float> filters, long top, long left, long stride, Filters<float> turned,
          const Parallel& parallel) {
  const long inputs = filters.inputs, outputs = filters.outputs;
  const long taps = turned.height * turned.width;
  const Range all{0, taps ? inputs : 0};
  const long task_inputs = kLanes * DivideUp(4096, outputs * std::max(taps, 1L));
  parallel(all.Pieces(task_inputs), [&](long task) {
    const Range own = all.Piece(task, task_inputs);
    for (long tap = 0; tap < taps; tap++) {
      const long y = top + tap / turned.width * stride, x = left + tap % turned.width * stride;
      const float* from = filters.data + (y * filters.width + x) * inputs * outputs;
      float* to = turned.data + (taps - 1 - tap) * inputs * outputs;
      for (long i = own.first; i < own.first + own.count; i += kLanes) {
        const long whole = i + kLanes <= inputs ? outputs / kLanes * kLanes : 0;
        for (long j = 0; j < whole; j += kLanes)
          TransposeSquare(from + i * outputs + j, outputs, to + j * inputs + i, inputs);
        for (long j = whole; j < outputs; j++)
          for (long k = i; k < std::min(i + kLanes, inputs); k++)
            to[j * inputs + k] = from[k * outputs + j];
      }
    }
  });
}

}  // namespace

void Convolve(Images<const float> input, Filters<const float> filters, Stepping stepping,
              Images<float> output, const Parallel& parallel) {
  if (SuitsWinograd(filters.height, filters.width, stepping.stride))
    return winograd::Convolve(input, filters.data, stepping.padding, output, parallel);
  direct::Convolve(input, filters, stepping, output, kEveryPixel, parallel);
}

void FilterGradient(Images<const float> input, Images<const float> upstream, Stepping stepping,
                    Filters<float> gradient, const Parallel& parallel) {
  if (SuitsWinograd(gradient.height, gradient.width, stepping.stride))
    return winograd::FilterGradient(input, upstream, stepping.padding, gradient, parallel);
  direct::FilterGradient(input, upstream, stepping, gradient, parallel);
}

// With a stride, only some taps ever meet a given input pixel. So the pixels fall into stride times
// stride grids, and each grid's gradient is a convolution of `upstream` with its own taps, turned.
void InputGradient(Images<const float> upstream, Filters<const float> filters, Stepping stepping,
                   Images<float> gradient, const Parallel& parallel) {
  const auto [padding, stride] = stepping;
  const std::unique_ptr<float[]> turned(new float[filters.size()]);
  const long inputs = filters.outputs, outputs = filters.inputs;
  for (long y = 0; y < std::min(stride, gradient.height); y++)
    for (long x = 0; x < std::min(stride, gradient.width); x++) {
      const long top = (y + padding.top) % stride, left = (x + padding.left) % stride;
      const long height = DivideUp(filters.height - top, stride);
      const long width = DivideUp(filters.width - left, stride);
      Turn(filters, top, left, stride, {turned.get(), height, width, inputs, outputs}, parallel);
      const Padding zeros{height - 1 - (y + padding.top) / stride,
                          width - 1 - (x + padding.left) / stride};
      if (SuitsWinograd(height, width, stride))
        return winograd::Convolve(upstream, turned.get(), zeros, gradient, parallel);
      direct::Convolve(upstream, {turned.get(), height, width, inputs, outputs}, {zeros, 1},
                       gradient, {{-y, -x}, stride}, parallel);
    }
}

}  // namespace zoo
