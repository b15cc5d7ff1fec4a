// Makes the kernels TensorFlow ops, and checks the shapes that they are given.
#include <atomic>
#include <memory>
#include <thread>

#include "kernels.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/tensor_util.h"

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

// `shapes` repeats what is known of the outputs of the ops that one of ours replaces.
#define DEFINE_OP(name, Kernel)                                               \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU), Kernel); \
  REGISTER_OP(name).Attr("shapes: list(shape)").SetShapeFn(ExplicitShapes)

template <class Float = const float>
Filters<Float> AsFilters(const Tensor& x) {
  return {Data(x), x.dim_size(0), x.dim_size(1), x.dim_size(2), x.dim_size(3)};
}

// A convolution relates three tensors. Each op computes one of them from the other two.
enum Role { kImages, kFilters, kOutput };

template <Role kResult>
class ConvolutionKernel : public tensorflow::OpKernel {
 public:
  explicit ConvolutionKernel(OpKernelConstruction* context) : OpKernel(context) {
    REQUIRE_OK(context->GetAttr("padding", &padding_));
    REQUIRE_OK(context->GetAttr("stride", &stride_));
    REQUIRE(padding_.size() == 4 && *std::min_element(padding_.begin(), padding_.end()) >= 0,
            "padding must be the numbers of zeros [top, bottom, left, right]");
  }

  void Compute(OpKernelContext* context) override {
    TensorShape shapes[3];
    for (int i = 0; i < context->num_inputs(); i++) {
      shapes[i] = context->input(i).shape();
      if (i == kResult) REQUIRE_OK(tensorflow::tensor::MakeShape(context->input(i), &shapes[i]));
      REQUIRE(shapes[i].dims() == 4, "images, filters and upstream must have four axes");
    }
    const auto images = shapes[kImages].dim_sizes(), filters = shapes[kFilters].dim_sizes();
    REQUIRE(images[3] == filters[2] && shapes[kFilters].num_elements(),
            "the images must have the channels that the filters take, and at least one");
    REQUIRE(SuitsWinograd(filters[0], filters[1], stride_) ||
                (filters[2] % kChannelMultiple == 0 && filters[3] % kChannelMultiple == 0),
            "only 3x3 filters at a stride of 1 take channels that are no multiple of 16");
    const long height = images[1] + padding_[0] + padding_[1] - filters[0] + stride_;
    const long width = images[2] + padding_[2] + padding_[3] - filters[1] + stride_;
    REQUIRE(height >= 0 && width >= 0, "the padded images are smaller than the filters");
    const TensorShape output{images[0], height / stride_, width / stride_, filters[3]};
    if (kResult == kOutput) shapes[kOutput] = output;
    REQUIRE(shapes[kOutput] == output, "upstream must have the shape of the convolution's output");
    Tensor* result;
    REQUIRE_OK(context->allocate_output(0, shapes[kResult], &result));
    const Stepping stepping{{padding_[0], padding_[2]}, stride_};
    const Parallel parallel = OnThreads(context);
    const auto input = [&](Role role) { return context->input(role); };
    if (!shapes[kImages].num_elements() || !output.num_elements()) {
      std::fill_n(Data(*result), result->NumElements(), 0.0f);
    } else if (kResult == kOutput) {
      Convolve(AsImages(input(kImages)), AsFilters(input(kFilters)), stepping,
               AsImages<float>(*result), parallel);
    } else if (kResult == kImages) {
      InputGradient(AsImages(input(kOutput)), AsFilters(input(kFilters)), stepping,
                    AsImages<float>(*result), parallel);
    } else {
      FilterGradient(AsImages(input(kImages)), AsImages(input(kOutput)), stepping,
                     AsFilters<float>(*result), parallel);
    }
  }

 private:
  std::vector<int32_t> padding_;
  int32_t stride_;
};
#define CONVOLUTION_RESULT \
  Output("result: float").Attr("padding: list(int)").Attr("stride: int >= 1")
DEFINE_OP("ZooConvolve", ConvolutionKernel<kOutput>)
    .Input("images: float").Input("filters: float").CONVOLUTION_RESULT;
DEFINE_OP("ZooInputGradient", ConvolutionKernel<kImages>)
    .Input("shape: int32").Input("filters: float").Input("upstream: float").CONVOLUTION_RESULT;
DEFINE_OP("ZooFilterGradient", ConvolutionKernel<kFilters>)
    .Input("images: float").Input("shape: int32").Input("upstream: float").CONVOLUTION_RESULT;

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
