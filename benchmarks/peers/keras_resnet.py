"""ResNet-20 on CIFAR-10 with Keras's own layers, `fit`, and TensorFlow's defaults."""

import time
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from benchmarks.peers import common


def conv_norm(x: Any, filters: int, size: int, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x)
    return layers.BatchNormalization(epsilon=1e-5)(x)


def resnet20() -> keras.Model:
    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(conv_norm(images, 16, 3))
    for stage, width in enumerate((16, 32, 64)):
        for block in range(3):
            stride = 2 if stage and not block else 1
            shortcut = x if block else conv_norm(x, width, 1, stride)
            x = conv_norm(layers.ReLU()(conv_norm(x, width, 3, stride)), width, 3)
            x = layers.ReLU()(x + shortcut)
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def augment(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.random_crop(tf.image.resize_with_crop_or_pad(image, 40, 40), (32, 32, 3))
    return tf.image.per_image_standardization(tf.image.random_flip_left_right(image)), label


def main() -> None:
    options = common.parser().parse_args()
    images, labels = common.read_cifar10(options.data_dir)
    dataset = (
        tf.data.Dataset.from_tensor_slices((images.transpose(0, 2, 3, 1), labels))
        .shuffle(len(labels))
        .repeat()
        .map(augment, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(options.batch_size)
        .prefetch(tf.data.AUTOTUNE)
    )
    model = resnet20()
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9, weight_decay=2e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    steps = common.WARM_UP_STEPS + options.steps
    model.fit(dataset, steps_per_epoch=steps, callbacks=[clock], verbose=0)
    common.report(options, ends[-1] - ends[common.WARM_UP_STEPS - 1])


if __name__ == "__main__":
    main()
