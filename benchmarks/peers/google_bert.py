"""Trains Google's BERT on stored batches, with dropout off, and saves the loss of each step.

    python -m official legacy --v1 google_bert.py FOLDER LEARNING_RATE WARMUP_STEPS

FOLDER holds what benchmarks/upstream_parity.py wrote.
"""

import sys
from typing import Any

import numpy as np
import tensorflow as tf
from bert import modeling, run_classifier

folder, rate, warmup = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
batches = dict(np.load(f"{folder}/batches.npz"))
steps = len(batches["label_ids"])
config = modeling.BertConfig.from_json_file(f"{folder}/bert_config.json")
model_fn = run_classifier.model_fn_builder(
    config, 2, f"{folder}/bert_model.ckpt", rate, steps, warmup, False, False
)
tf.nn.dropout = lambda inputs, *_, **__: inputs  # its classifier has a rate that no setting reaches

features = tf.data.Dataset.from_tensor_slices(batches).make_one_shot_iterator().get_next()
spec: Any = model_fn(features, None, tf.estimator.ModeKeys.TRAIN, {})
# Its train_op reads the global step and raises it in no fixed order, so the step is fed instead.
step = tf.convert_to_tensor(tf.train.get_global_step())
with tf.train.MonitoredSession() as session:
    losses = [session.run([spec.loss, spec.train_op], {step: n})[0] for n in range(steps)]
np.save(f"{folder}/losses.npy", losses)
