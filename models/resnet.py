"""Residual networks.

Version 1 follows He et al., "Deep Residual Learning for Image Recognition" (arXiv:1512.03385),
with a bottleneck's stride on its 3x3 convolution, which is known as v1.5. Version 2 is the
pre-activation network of "Identity Mappings in Deep Residual Networks" (arXiv:1603.05027).
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import keras
from keras import layers

from official.models.batch_norm import FusedBatchNorm
from official.models.convolution import Convolution
from official.models.saving import SavedByArguments

DataFormat = Literal["channels_last", "channels_first"]
Block = Callable[["BlockLayers", Any, int, int, str], Any]
"""Takes the layers to build with, a tensor, its stage's width, a stride and a name of its own."""
HEAD = "dense"
"""The name of the classifier layer."""
IMAGENET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_UPSTREAM_NAMES = {
    layers.Conv2D: "conv2d",
    FusedBatchNorm: "batch_normalization",
    layers.Dense: "dense",
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    blocks: tuple[int, ...]
    """The number of blocks in each stage. Later stages halve resolution and double width."""
    width: int
    version: int = 1
    bn_momentum: float = 0.997
    bottleneck: bool = False
    large_images: bool = False
    """Whether the stem reduces the resolution to a quarter."""
    resnet_d: bool = False
    """Whether the stem is three 3x3 convolutions and shortcuts average-pool (arXiv:1812.01187)."""
    torch_layout: bool = False
    """Whether, as in PyTorch, max-pooling pads both sides and shortcuts project only to reshape."""
    filters: dict[str, int] | None = None
    """Filter counts that replace the usual ones, by convolution name. Pruning sets them."""

    def __post_init__(self) -> None:
        if self.version not in (1, 2):
            raise ValueError(f"resnet_version must be 1 or 2; got {self.version}")
        if self.torch_layout and self.version != 1:
            raise ValueError("torch_layout, which Hugging Face ResNets use, needs resnet_version 1")


def cifar_architecture(depth: int, **options: Any) -> Architecture:
    if depth < 8 or depth % 6 != 2:
        below = max(8, depth - (depth - 2) % 6)
        raise ValueError(f"resnet_size must be 6n+2, such as {below} or {below + 6}; got {depth}")
    return Architecture(blocks=((depth - 2) // 6,) * 3, width=16, **options)


def imagenet_architecture(depth: int, **options: Any) -> Architecture:
    if depth not in IMAGENET_BLOCKS:
        raise ValueError(f"resnet_size must be one of {list(IMAGENET_BLOCKS)}; got {depth}")
    return Architecture(
        blocks=IMAGENET_BLOCKS[depth],
        width=64,
        bottleneck=depth >= 50,
        large_images=True,
        **options,
    )


def head_for(num_classes: int) -> keras.Layer:
    """The last layer. For no classes, it passes on the features that a classifier would read."""
    options = {"dtype": "float32", "name": HEAD}
    return layers.Dense(num_classes, **options) if num_classes else layers.Identity(**options)


@keras.saving.register_keras_serializable(package="official")
class ResNet(SavedByArguments, keras.Model):
    """Maps channels-last images to float32 logits, whatever layout and precision it computes in."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        num_classes: int,
        channels: int = 3,
        data_format: DataFormat | None = None,
        dtype: str | None = None,
        block: Block | None = None,
    ) -> None:
        """`dtype` is a Keras policy, such as "mixed_float16"; the default is the global one.

        `block` replaces the residual block. docs/changing-a-model.md shows one.
        """
        images = keras.Input((None, None, channels), name="images")
        body = BlockLayers(architecture, data_format or "channels_last", dtype)
        features, stages = body.from_images(images, block)
        logits = head_for(num_classes)(features)
        super().__init__(images, logits, name="resnet")
        self.architecture = architecture
        self._stages = functools.cache(lambda: keras.Model(images, stages, name="feature_maps"))
        self.remember(
            architecture=architecture,
            num_classes=num_classes,
            channels=channels,
            data_format=data_format,
            dtype=dtype,
            **({"block": block} if block else {}),
        )

    def __call__(self, inputs: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Keras takes `training` by keyword only; Estimator-era code passes it by position."""
        return super().__call__(inputs, training=training, **kwargs)

    def feature_maps(self, images: Any, training: bool = False) -> list[Any]:
        """Returns the outputs of the stem, before it pools, and of each stage, channels last."""
        maps = self._stages()(images, training=training)
        if self.get_layer("stem_conv").data_format == "channels_last":
            return maps
        return [keras.ops.transpose(each, (0, 2, 3, 1)) for each in maps]

    def upstream_variables(self) -> dict[str, keras.Variable]:
        """Returns the weights by their names in tensorflow/models, which numbers its layers."""

        def order(layer: keras.Layer) -> tuple[object, ...]:
            numbers = [int(each) for each in re.findall(r"\d+", layer.name)]
            return layer.name.startswith("final"), numbers[:2], numbers[2:], layer.name

        found: dict[str, keras.Variable] = {}
        for kind, old in _UPSTREAM_NAMES.items():
            own = sorted((each for each in self.layers if isinstance(each, kind)), key=order)
            for number, layer in enumerate(own):
                scope = f"resnet_model/{old}_{number}" if number else f"resnet_model/{old}"
                found |= {f"{scope}/{v.name}": v for v in layer.weights if v.name != "updates"}
        return found

    def freeze_body(self) -> None:
        """Leaves only the head trainable. Batch norm then keeps its statistics too."""
        for layer in self.layers:
            layer.trainable = layer.name == HEAD


class BlockLayers:
    """Applies new layers to a tensor, in a ResNet's layout and precision, and with its settings."""

    def __init__(self, architecture: Architecture, data_format: str, dtype: str | None) -> None:
        self.architecture = architecture
        self.channels_first = data_format == "channels_first"
        self.dtype = dtype
        self.spatial = {"data_format": data_format, "dtype": dtype}

    def from_images(self, x: Any, block: Block | None) -> tuple[Any, list[Any]]:
        """Returns the pooled features, and the outputs of the stem and of each stage."""
        architecture = self.architecture
        if self.channels_first:
            x = layers.Permute((3, 1, 2), dtype=self.dtype)(x)
        stages = [self.stem(x)]
        x = self.max_pool(stages[0]) if architecture.large_images else stages[0]
        for stage, count in enumerate(architecture.blocks):
            for index in range(count):
                name = f"stage{stage + 1}_block{index + 1}"
                stride = 2 if stage > 0 and index == 0 else 1
                x = (block or BlockLayers.block)(
                    self, x, architecture.width * 2**stage, stride, name
                )
            stages.append(x)
        if architecture.version == 2:
            x = self.norm_relu(x, "final_bn")
        return layers.GlobalAveragePooling2D(**self.spatial)(x), stages

    def stem(self, x: Any) -> Any:
        architecture, width = self.architecture, self.architecture.width
        size, stride = (7, 2) if architecture.large_images else (3, 1)
        if architecture.resnet_d:
            for name in ("a", "b"):
                x = self.conv(x, width // 2, 3, stride, f"stem_conv_{name}")
                x, size, stride = self.norm_relu(x, f"stem_bn_{name}"), 3, 1
        x = self.conv(x, width, size, stride, "stem_conv")
        return self.norm_relu(x, "stem_bn") if architecture.version == 1 else x

    def max_pool(self, x: Any) -> Any:
        if self.architecture.torch_layout:  # after a ReLU, zeros pad as well as minus infinity
            x = layers.ZeroPadding2D(1, **self.spatial)(x)
        padding = "valid" if self.architecture.torch_layout else "same"
        return layers.MaxPooling2D(3, 2, padding, **self.spatial)(x)

    def block(self, x: Any, width: int, stride: int, name: str) -> Any:
        """The usual residual block. In the first of a stage, the shortcut has a convolution."""
        reshapes = stride > 1 or self.architecture.bottleneck
        projects = name.endswith("_block1") and (reshapes or not self.architecture.torch_layout)
        usual = self.block_v1 if self.architecture.version == 1 else self.block_v2
        return usual(x, width, stride, projects, name)

    def branch(self, width: int, stride: int) -> list[tuple[int, int, int]]:
        """Returns the filters, kernel size and stride of each convolution in a block."""
        if self.architecture.bottleneck:
            return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        return [(width, 3, stride), (width, 3, 1)]

    def block_v1(self, x: Any, width: int, stride: int, projects: bool, name: str) -> Any:
        branch = self.branch(width, stride)
        shortcut = x
        if projects:
            shortcut = self.projection(x, branch[-1][0], stride, name)
            shortcut = self.norm(shortcut, f"{name}_shortcut_bn")
        for number, shape in enumerate(branch, 1):
            norm = self.norm if number == len(branch) else self.norm_relu
            x = norm(self.conv(x, *shape, f"{name}_conv{number}"), f"{name}_bn{number}")
        return layers.ReLU(dtype=self.dtype, name=name)(self.add(x, shortcut))

    def block_v2(self, x: Any, width: int, stride: int, projects: bool, name: str) -> Any:
        branch = self.branch(width, stride)
        shortcut = x
        for number, shape in enumerate(branch, 1):
            x = self.norm_relu(x, f"{name}_bn{number}")
            if projects and number == 1:
                shortcut = self.projection(x, branch[-1][0], stride, name)
            x = self.conv(x, *shape, f"{name}_conv{number}")
        return self.add(x, shortcut, name)

    def projection(self, x: Any, filters: int, stride: int, name: str) -> Any:
        if self.architecture.resnet_d and stride > 1:
            x, stride = layers.AveragePooling2D(stride, stride, "same", **self.spatial)(x), 1
        return self.conv(x, filters, 1, stride, f"{name}_shortcut_conv")

    def conv(self, x: Any, filters: int, size: int, stride: int, name: str) -> Any:
        # With a stride, "same" padding would depend on the input's size. Padding inside the
        # convolution is slower on a CPU: 0.89 of ResNet-20's throughput.
        if stride > 1 and size > 1:
            x = layers.ZeroPadding2D(size // 2, **self.spatial)(x)
        return Convolution(
            (self.architecture.filters or {}).get(name, filters),
            size,
            stride,
            padding="same" if stride == 1 else "valid",
            use_bias=False,
            kernel_initializer=keras.initializers.VarianceScaling(),
            name=name,
            **self.spatial,
        )(x)

    def norm(self, x: Any, name: str) -> Any:
        return FusedBatchNorm(
            axis=1 if self.channels_first else -1,
            momentum=self.architecture.bn_momentum,
            epsilon=1e-5,
            dtype=self.dtype,
            name=name,
        )(x)

    def norm_relu(self, x: Any, name: str) -> Any:
        return layers.ReLU(dtype=self.dtype, name=f"{name}_relu")(self.norm(x, name))

    def add(self, x: Any, shortcut: Any, name: str | None = None) -> Any:
        return layers.Add(dtype=self.dtype, name=name)([x, shortcut])
