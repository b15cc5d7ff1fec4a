"""MLPerf's closed division with its real settings and rules, a tiny model and scripted scores.

The logs of these runs show nothing about any model, and stay in the tests.
"""

import dataclasses

import keras
import tensorflow as tf

from official.bert import run_pretraining
from official.bert.pretraining import mlperf_rules as bert_rules
from official.models.bert import BertConfig
from official.resnet import imagenet_main
from official.resnet.classifier import mlperf_rules as resnet_rules
from official.utils import EstimatorSpec, Experiment, model

FAMILIES = {
    "resnet": (imagenet_main.recipe, resnet_rules, {"batch_size": 32_768}),
    "bert": (
        run_pretraining.recipe,
        bert_rules,
        {"batch_size": 16_384, "bert_config": BertConfig(30_522, 1024, 24, 16, 4096)}
        | {"init_checkpoint": "large", "eval_file": "held_out"},
    ),
}


def networks(params):
    return {"net": keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])}


@model(networks, lambda params: {"net": keras.optimizers.SGD()})
def model_fn(features, labels, mode, params, networks):
    outputs = networks["net"](features)
    return EstimatorSpec(mode, {"y": outputs}, {"net": outputs**2})


def input_fn(mode):
    batch = tf.data.Dataset.from_tensors(tf.ones([1, 1]))
    return batch.repeat() if mode == "train" else batch


def settings_of(name, **changes):
    recipe, _, given = FAMILIES[name]
    return recipe.resolve({"recipe": "mlperf"} | given | changes)


def run(name, evaluations, eval_examples=None, **changes):
    """Reaches the target at the last of this many evaluations, or never if that is None."""
    recipe, rules, given = FAMILIES[name]

    def plan(settings):
        # The tiny model stands for the network, its initial weights and its accumulated parts.
        params = settings.replace(num_train_examples=settings.num_train_examples or 156_725_653)
        benchmark, scores = rules.benchmark(params), []

        def score(*_):
            scores.append(benchmark.target + 0.001 if len(scores) + 1 == evaluations else 0.5)
            return {
                "accuracy": scores[-1],
                "eval_examples": eval_examples or benchmark.eval_examples,
            }

        return Experiment(
            model_fn=model_fn.with_data(score_fn=score),
            params=params.replace(
                pretrained_model_checkpoint_path=None, gradient_accumulation_steps=1
            ),
            train_input_fn=input_fn,
            eval_input_fn=input_fn,
            dataset_name="scripted",
            mlperf=benchmark,
        )

    quick = {"iterations_per_loop": 1000, "hooks": (), "log_step_count_steps": 10_000}
    return dataclasses.replace(recipe, plan=plan).run(
        {"recipe": "mlperf"} | given | quick | changes
    )
