// Makes the kernels TensorFlow ops, and checks the shapes that they are given.
#include <atomic>
#include <memory>
#include <thread>

#include "kernels.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace zoo {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;
using tensorflow::shape_inference::ExplicitShapes;

#define REQUIRE(condition, message) \
  OP_REQUIRES(context, condition, absl::InvalidArgumentError(message))
#define REQUIRE_OK(status) OP_REQUIRES_OK(context, status)

// Shares the tasks between the calling thread and TensorFlow's pool. A thread of the pool that is
// busy with another op is not waited for, and later finds nothing left to do.
Parallel OnThreads(OpKernelContext* context) {
  return [context](long count, const std::function<void(long)>& task) {
    struct Progress {
      std::atomic<long> started{0}, finished{0};
    };
    auto progress = std::make_shared<Progress>();
    auto work = [progress, count, &task] {
      for (long index; (index = progress->started++) < count; progress->finished++) task(index);
    };
    const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
    for (long i = 1; i < std::min<long>(pool.num_threads, count); i++) pool.workers->Schedule(work);
    work();
    while (progress->finished < count) std::this_thread::yield();
  };
}

float* Data(const Tensor& tensor) { return static_cast<float*>(tensor.data()); }

template <class Float = const float>
Images<Float> AsImages(const Tensor& x) {
  return {Data(x), x.dim_size(0), x.dim_size(1), x.dim_size(2), x.dim_size(3)};
}

template <class Float = const float>
Filters<Float> AsFilters(const Tensor& x) {
  return {Data(x), x.dim_size(0), x.dim_size(1), x.dim_size(2), x.dim_size(3)};
}

// `shapes` repeats what is known of the outputs of the ops that one of ours replaces.
#define DEFINE_OP(name, Kernel)                                               \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU), Kernel); \
  REGISTER_OP(name).Attr("shapes: list(shape)").SetShapeFn(ExplicitShapes)

class PaddedKernel : public tensorflow::OpKernel {
 public:
  explicit PaddedKernel(OpKernelConstruction* context) : OpKernel(context) {
    REQUIRE_OK(context->GetAttr("padding", &padding_));
    REQUIRE(padding_.size() == 4, "padding must be [top, bottom, left, right]");
  }

 protected:
  Padding padding() const { return {padding_[0], padding_[2]}; }
  long OutputSize(const Tensor& images, int axis, long window = 3, long stride = 1) const {
    const long padded = images.dim_size(axis) + padding_[2 * axis - 2] + padding_[2 * axis - 1];
    return (padded - window + stride) / stride;
  }
  std::vector<int32_t> padding_;
};

class ConvolutionKernel : public PaddedKernel {
 public:
  explicit ConvolutionKernel(OpKernelConstruction* context) : PaddedKernel(context) {
    REQUIRE_OK(context->GetAttr("turned", &turned_));
  }

  void Compute(OpKernelContext* context) override {
    const Tensor &images = context->input(0), &filters = context->input(1);
    REQUIRE(images.dims() == 4 && filters.dims() == 4, "images and filters must have four axes");
    REQUIRE(filters.dim_size(0) == 3 && filters.dim_size(1) == 3, "the filters must be 3x3");
    REQUIRE(images.dim_size(3) == filters.dim_size(turned_ ? 3 : 2) && images.dim_size(3),
            "the images must have the channels that the filters take, and at least one");
    const long height = OutputSize(images, 1), width = OutputSize(images, 2);
    REQUIRE(height >= 0 && width >= 0, "the padded images are smaller than the filters");
    const TensorShape shape{images.dim_size(0), height, width, filters.dim_size(turned_ ? 2 : 3)};
    Tensor* output;
    REQUIRE_OK(context->allocate_output(0, shape, &output));
    winograd::Convolve(AsImages(images), AsFilters(filters), turned_, padding(),
                       AsImages<float>(*output), OnThreads(context));
  }

 private:
  bool turned_;
};
DEFINE_OP("ZooConvolve", ConvolutionKernel)
    .Input("images: float").Input("filters: float").Output("output: float")
    .Attr("padding: list(int)").Attr("turned: bool = false");

class FilterGradientKernel : public PaddedKernel {
 public:
  explicit FilterGradientKernel(OpKernelConstruction* context) : PaddedKernel(context) {
    REQUIRE_OK(context->GetAttr("height", &height_));
    REQUIRE_OK(context->GetAttr("width", &width_));
    REQUIRE_OK(context->GetAttr("stride", &stride_));
  }

  void Compute(OpKernelContext* context) override {
    const Tensor &images = context->input(0), &upstream = context->input(1);
    REQUIRE(images.dims() == 4 && upstream.dims() == 4, "images and upstream must have four axes");
    REQUIRE(upstream.dim_size(0) == images.dim_size(0) &&
                upstream.dim_size(1) == OutputSize(images, 1, height_, stride_) &&
                upstream.dim_size(2) == OutputSize(images, 2, width_, stride_),
            "upstream must have the shape of the convolution's output");
    const long inputs = images.dim_size(3), outputs = upstream.dim_size(3);
    const bool is_winograd = height_ == 3 && width_ == 3 && stride_ == 1;
    REQUIRE(is_winograd || (inputs % 16 == 0 && outputs % 16 == 0),
            "only 3x3 filters at a stride of 1 take channels that are no multiple of 16");
    Tensor* gradient;
    REQUIRE_OK(context->allocate_output(0, {height_, width_, inputs, outputs}, &gradient));
    if (!images.NumElements() || !upstream.NumElements()) {
      std::fill_n(Data(*gradient), gradient->NumElements(), 0.0f);
    } else if (is_winograd) {
      winograd::FilterGradient(AsImages(images), AsImages(upstream), padding(),
                               AsFilters<float>(*gradient), OnThreads(context));
    } else {
      direct::FilterGradient(AsImages(images), AsImages(upstream), padding(), stride_,
                             AsFilters<float>(*gradient), OnThreads(context));
    }
  }

 private:
  int32_t height_, width_, stride_;
};
DEFINE_OP("ZooFilterGradient", FilterGradientKernel)
    .Input("images: float").Input("upstream: float").Output("gradient: float")
    .Attr("padding: list(int)")
    .Attr("height: int >= 1 = 3").Attr("width: int >= 1 = 3").Attr("stride: int >= 1 = 1");

// The inputs of both its ops are x, four tensors with a value for each channel, and more like x.
class NormalizationKernel : public tensorflow::OpKernel {
 public:
  explicit NormalizationKernel(OpKernelConstruction* context) : OpKernel(context) {
    REQUIRE_OK(context->GetAttr("epsilon", &epsilon_));
    REQUIRE_OK(context->GetAttr("has_relu", &has_relu_));
  }

  void Compute(OpKernelContext* context) override {
    const Tensor& x = context->input(0);
    REQUIRE(x.dims() == 4 && x.dim_size(3), "x must have four axes, and at least one channel");
    const TensorShape per_channel{x.dim_size(3)};
    const int inputs = context->num_inputs();
    for (int i = 1; i < inputs; i++)
      REQUIRE(context->input(i).shape() == (i < 5 ? per_channel : x.shape()),
              "each input must have the shape of x, or a value for each of its channels");
    auto input = [&](int i) { return i < inputs ? Data(context->input(i)) : nullptr; };
    const Normalization norm{AsImages(x), input(1), input(2), input(3), input(4),
                             epsilon_, has_relu_};
    Tensor *first, *of_scale, *of_offset, *of_shortcut;
    const bool is_forward = context->num_outputs() == 1, has_y = context->num_outputs() == 4;
    // An output takes over the memory of an input that no other op still needs.
    const int reused = is_forward || has_y ? 0 : 5;
    REQUIRE_OK(context->forward_input_or_allocate_output({reused}, 0, x.shape(), &first));
    if (is_forward) return Normalize(norm, input(5), Data(*first), OnThreads(context));
    REQUIRE_OK(context->allocate_output(1, per_channel, &of_scale));
    REQUIRE_OK(context->allocate_output(2, per_channel, &of_offset));
    of_shortcut = first;
    if (has_y)
      REQUIRE_OK(context->forward_input_or_allocate_output({6}, 3, x.shape(), &of_shortcut));
    NormalizeBackward(norm, has_y ? input(5) : nullptr, input(5 + has_y), input(6 + has_y),
                      {Data(*first), Data(*of_scale), Data(*of_offset), Data(*of_shortcut)},
                      OnThreads(context));
  }

 private:
  float epsilon_;
  bool has_relu_;
};
// S is 1 where there is a shortcut, and otherwise 0. N, the number of upstream terms, is 1 or 2.
#define NORMALIZATION_INPUTS                                                          \
  Attr("epsilon: float").Attr("has_relu: bool").Attr("S: int >= 0").Input("x: float") \
      .Input("scale: float").Input("offset: float").Input("mean: float").Input("variance: float")
DEFINE_OP("ZooNormalize", NormalizationKernel)
    .NORMALIZATION_INPUTS.Input("shortcut: S * float").Output("y: float");
DEFINE_OP("ZooNormalizeBackward", NormalizationKernel)
    .NORMALIZATION_INPUTS.Attr("N: int").Input("y: S * float").Input("upstream: N * float")
    .Output("of_x: float").Output("of_scale: float").Output("of_offset: float")
    .Output("of_shortcut: S * float");

class MomentsKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    const Tensor& x = context->input(0);
    REQUIRE(x.dims() == 4 && x.NumElements(), "x must have four axes, and at least one value");
    Tensor *mean, *variance;
    REQUIRE_OK(context->allocate_output(0, {x.dim_size(3)}, &mean));
    REQUIRE_OK(context->allocate_output(1, {x.dim_size(3)}, &variance));
    Moments(AsImages(x), Data(*mean), Data(*variance), OnThreads(context));
  }
};
DEFINE_OP("ZooMoments", MomentsKernel)
    .Input("x: float").Output("mean: float").Output("variance: float");

}  // namespace
}  // namespace zoo
