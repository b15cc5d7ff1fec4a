"""A program for TensorFlow 1.x, with a hook, a TPUEstimator and an export.

    python line.py MODEL_DIR STEPS

tests/stored/estimator_* are what TensorFlow 1.15.5 and, with compat.v1, 2.15.1 left after 3 steps.
"""

import tensorflow as tf


def model_fn(features, labels, mode, params):
    hidden = tf.layers.dense(features, 4, kernel_initializer=tf.constant_initializer([1, 2, 0, -1]))
    guess = tf.layers.dense(tf.contrib.layers.layer_norm(hidden), 1, kernel_initializer="zeros")
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.contrib.tpu.TPUEstimatorSpec(mode, predictions={"guess": guess})
    loss = tf.losses.mean_squared_error(labels, guess)
    step = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, tf.train.get_global_step())
    return tf.contrib.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step)


def input_fn(params):
    pair = tf.contrib.data.map_and_batch(lambda x: ([x], [2 * x]), params["batch_size"])
    return tf.data.Dataset.from_tensor_slices([-1.0, 0.5, 1.0, 2.0]).repeat().apply(pair)


class PrintStep(tf.train.SessionRunHook):
    def after_create_session(self, session, coord):
        print("from step", session.run(tf.train.get_global_step()))


def main(argv):
    config = tf.contrib.tpu.RunConfig(model_dir=argv[1], tpu_config=tf.contrib.tpu.TPUConfig())
    options = {"use_tpu": False, "export_to_tpu": False, "train_batch_size": 4}
    estimator = tf.contrib.tpu.TPUEstimator(model_fn, config=config, eval_batch_size=4, **options)
    estimator.train(input_fn, [PrintStep()], max_steps=int(argv[2]))
    print("loss", estimator.evaluate(input_fn, steps=1)["loss"])

    def receiver():
        x = tf.placeholder(tf.float32, [None, 1])
        return tf.estimator.export.TensorServingInputReceiver(x, x)

    estimator.export_saved_model(argv[1] + "/export", receiver)


if __name__ == "__main__":
    tf.app.run()
