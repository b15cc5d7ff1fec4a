"""The checks. Each returns what it measured, or raises Failure with what to do about it."""

import inspect
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.check import gpu_audit, gpu_kernels
from official.utils.check.subject import STEPS, Subject
from official.utils.data.input_fn import InputContext, InputFn, takes_context, wanted
from official.utils.errors import first_line
from official.utils.export import named_tensors
from official.utils.kernels.rewriting import standard_ops
from official.utils.run.experiment import bound_input
from official.utils.training.contract import EstimatorSpec, ModeKeys, Weighted
from official.utils.training.devices import rows
from official.utils.training.devices.feed import Batch
from official.utils.training.inspection.mistakes import offering_global_step
from official.utils.training.model_fn import ModelFn
from official.utils.training.step import onednn_workarounds
from official.utils.training.weights.names import layers_of

_OVERFIT_STEPS = 20
_SAMPLED_BATCHES, _MOST_SHAPES = 100, 16
_FAULTS_SHOWN = 3


class Failure(Exception):
    """The recipe is at fault."""


class Inapplicable(Exception):
    """The check cannot judge this recipe."""


def command_runs_imported_functions(subject: Subject) -> str:
    """Compares what `plan` returns with what a user gets who imports `model_fn` and `input_fn`."""
    experiment = subject.experiment
    model_fn, input_fn = (getattr(subject.module, name, None) for name in ("model_fn", "input_fn"))
    if not (isinstance(model_fn, ModelFn) and input_fn):
        raise Inapplicable("the recipe's module has no `model_fn`, or no `input_fn`")
    if model_fn.parts != experiment.model_fn.parts:
        raise Failure(
            "The plan's model has another function, or other networks or optimizers, than the "
            "module's `model_fn`. Give that one to the Experiment."
        )
    for mode in (ModeKeys.TRAIN, ModeKeys.EVAL):
        is_training = mode == ModeKeys.TRAIN
        imported = bound_input(input_fn, is_training, experiment.params)
        try:
            inspect.signature(imported).bind(**wanted(imported, context=None, mode=None))
        except TypeError as error:
            raise Inapplicable(f"only the plan can call `input_fn`: {error}") from None
        planned = subject.train_input_fn if is_training else subject.eval_input_fn
        if _first_batches(subject, imported, mode) != _first_batches(subject, planned, mode):
            raise Failure(
                f"For {'training' if is_training else 'evaluation'}, the plan's input gives other "
                "batches than the module's `input_fn`. Let the plan call that function, as "
                "Experiment.of(model_fn, input_fn, params) does."
            )
    return "the same model, and the same batches"


def _first_batches(subject: Subject, input_fn: InputFn, mode: ModeKeys) -> list[Any]:
    batches = list(subject.trained.feed.stacked(input_fn, mode).take(STEPS))
    return [each.numpy().tolist() for each in tf.nest.flatten(batches, expand_composites=True)]


def loss_falls(subject: Subject) -> str:
    """Each loss alone, with the other networks held still, since a GAN's losses fight."""
    model_fn, findings = subject.experiment.model_fn, []
    for name in model_fn.optimizers_fn(subject.experiment.params):

        def only(params: Any, name: str = name) -> Any:
            return {name: model_fn.optimizers_fn(params)[name]}

        estimator = subject.estimator(model_fn=model_fn.with_optimizers(only))
        iterator, losses = estimator.feed.training(subject.one_batch, 0), []
        for _ in range(_OVERFIT_STEPS):
            estimator.state.global_step.assign(0)  # the same dropout mask each time
            values = estimator.train_step.run(iterator, 1)[1]
            losses.append(float(values.get(f"{name}_loss", values["loss"])))
        first, last = losses[0], float(np.min(losses[-5:]))
        findings.append(f"{name}: {first:.4g} to {last:.4g}")
        if not last < first - 1e-3 * abs(first):
            raise Failure(
                f"In {_OVERFIT_STEPS} steps on one batch, the loss went from {first:.4g} to "
                f"{last:.4g} for {name!r}. Look at the learning rate (zero, far too high, or "
                "warming up for longer than this) and at the sign of the loss."
            )
    return ", ".join(findings)


def gradients_reach_everything(subject: Subject) -> str:
    estimator, unreached, count = subject.trained, [], 0
    for update in estimator.state.updates:
        with tf.GradientTape() as tape, offering_global_step(estimator.state.global_step):
            spec = estimator.model_fn(
                *subject.batch.arguments, ModeKeys.TRAIN, estimator.params, estimator.networks
            )
            # Weight decay reaches every variable, and would hide one that the data does not.
            terms = spec.terms(update.name)
            of_data = [each for each in terms if isinstance(each, Weighted) or each.shape.rank]
            loss = EstimatorSpec(spec.mode, losses={update.name: of_data or terms}).loss
        count += len(update.variables)
        with onednn_workarounds.avoiding_onednn_bugs():
            gradients = tape.gradient(loss, update.variables)
        for variable, gradient in zip(update.variables, gradients, strict=True):
            if gradient is None or not np.any(tf.convert_to_tensor(gradient)):
                unreached.append(variable.path)
    if unreached:
        raise Failure(
            f"No gradient reaches {len(unreached)} of {count} variables: "
            f"{', '.join(unreached[:5])}. Look for a layer that is never called, a "
            "stop_gradient, or an op without a gradient; or freeze them on purpose."
        )
    return f"{count} variables"


def replicas_agree(subject: Subject) -> str:
    """One step of plain SGD at rate 1 shows the gradient; Adam would amplify rounding."""
    model_fn = subject.experiment.model_fn
    plain = model_fn.with_optimizers(
        lambda params: {name: keras.optimizers.SGD(1.0) for name in model_fn.optimizers_fn(params)}
    )
    steps = []
    for replicas in (1, 2):
        estimator = subject.estimator(
            replicas=replicas, model_fn=plain, sync_batch_norm=True, xla=False
        )
        for layer in itertools.chain(*map(layers_of, estimator.networks.values())):
            if isinstance(layer, keras.layers.Dropout):
                layer.rate = 0.0
        variables = [each for update in estimator.state.updates for each in update.variables]
        before = _flat(variables)
        estimator.train_step.run(estimator.feed.training(subject.one_batch, 0), 1)
        steps.append(_flat(variables) - before)
    error = float(np.linalg.norm(steps[0] - steps[1]) / (np.linalg.norm(steps[0]) + 1e-30))
    if error < 1e-2:
        return f"gradients differ by {error:.0e} of their norm"
    if estimator.state.draws_in(ModeKeys.TRAIN):
        raise Inapplicable("the model draws other random numbers on each replica")
    raise Failure(
        f"With dropout off and batch norm synchronized, the gradients of one and two replicas "
        f"differ by {error:.0%}. The model_fn sees only its replica's examples: return a loss for "
        "each, rather than a sum or anything else that mixes them, and draw noise in the input_fn."
    )


def resume_is_exact(subject: Subject) -> str:
    input_fn = subject.train_input_fn
    first_half = subject.estimator().train(input_fn, steps=STEPS // 2)
    resumed = subject.estimator(model_dir=first_half.model_dir).train(input_fn, max_steps=STEPS)
    unbroken = subject.trained.train(input_fn, max_steps=STEPS)  # only reloads its checkpoint
    if resumed.state.weights_sha256() == unbroken.state.weights_sha256():
        return f"identical weights after {STEPS} steps"
    if not takes_context(input_fn):
        raise Failure(
            "A resumed run ends in other weights. The training input_fn has no `context` "
            "parameter, so its data starts again. A lambda hides one: use functools.partial."
        )
    raise Failure(
        "A resumed run ends in other weights. The input must depend on context.seed and "
        "context.start_step alone. Look also for state outside the networks."
    )


def evaluation_counts_everything(subject: Subject) -> str:
    input_fn, expected = subject.eval_input_fn, subject.experiment.eval_examples
    one = subject.trained.evaluate(input_fn)
    counted = one["eval_examples"]
    if expected not in (None, counted):
        raise Failure(
            f"Evaluation counted {counted} of {expected} examples. Look for drop_remainder, "
            "repeat or a filter in the evaluation input."
        )
    if expected is None and _drops_remainder(subject):
        raise Failure(
            "Every evaluation batch has one size, so the last examples may be dropped. Remove "
            "drop_remainder, or state the set's size as Experiment.eval_examples."
        )
    whole, sharded = (_count_rows(subject, shards) for shards in (1, 2))
    if takes_context(input_fn) and sharded != whole:
        raise Failure(
            f"Two workers would evaluate {sharded} examples rather than {whole}. The input_fn "
            "takes `context`, so it must keep to context.shard_index of context.num_shards."
        )
    if subject.trained.state.draws_in(ModeKeys.EVAL):
        return f"{counted} examples"  # whose scores differ with each replica's random numbers
    two = subject.estimator(replicas=2, model_dir=subject.trained.model_dir).evaluate(input_fn)
    for name, value in one.items():
        if not math.isclose(value, two[name], rel_tol=1e-3, abs_tol=1e-5):
            raise Failure(
                f"{name} is {value:.5g} on one replica and {two[name]:.5g} on two. Return values "
                "for each example, and call the networks with training=False in evaluation."
            )
    return f"{counted} examples, the same scores on two replicas"


def export_equals_predict(subject: Subject) -> str:
    experiment, estimator = subject.experiment, subject.trained
    raw = experiment.raw_examples
    if raw is None and experiment.model_fn.serving_fn:
        raise Inapplicable("Experiment.raw_examples is not given")
    batches = estimator.feed.stacked(subject.eval_input_fn, ModeKeys.PREDICT).unbatch()
    features = batches.element_spec.features
    passed_through = features if isinstance(features, dict) else {}  # such as an example's id
    if raw is None:
        raw = next(iter(batches)).features
    raw = rows.each_tensor(lambda each: each if tf.is_tensor(each) else tf.constant(each), raw)
    count = int(rows.count(raw))
    expected = list(itertools.islice(estimator.predict(subject.eval_input_fn), count))
    if estimator.state.draws_in(ModeKeys.PREDICT):
        raise Inapplicable("the predictions are random")
    model = tf.saved_model.load(estimator.export_saved_model(f"{subject.scratch}/export"))
    for size in (1, count):
        first = rows.each_tensor(partial(rows.take, rows=tf.range(size)), raw)
        served = model.signatures["predict"](**named_tensors.request(first))
        for name in expected[0]:
            wanted_values = [each[name] for each in expected[:size]]
            values = served.get(name, served.get(f"{name}_values"))
            if values is None and name in passed_through:
                continue
            if values is None or not _are_close(values, wanted_values):
                raise Failure(
                    f"The export's {name!r} differs from predict's, on a batch of {size}. "
                    "Serving.preprocess must do what the evaluation input does, and the model_fn "
                    "must call its networks with training=False."
                )
    return f"on batches of 1 and {count}"


def _are_close(served: tf.Tensor, predicted: list[Any]) -> bool:
    values, wanted_values = served.numpy().ravel(), np.concatenate([np.ravel(e) for e in predicted])
    if served.dtype == tf.string or values.shape != wanted_values.shape:
        return values.tolist() == wanted_values.tolist()
    return bool(np.allclose(values, wanted_values, rtol=1e-3, atol=1e-5))


def _require_dense_numbers(subject: Subject, consequence: str) -> None:
    for spec in tf.nest.flatten(subject.batches.element_spec):
        if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
            raise Inapplicable(f"the input has strings, or is ragged or sparse, {consequence}")


def step_compiles(subject: Subject) -> str:
    _require_dense_numbers(subject, "which rules out --xla and TPUs")
    specs, shapes = tf.nest.flatten(subject.batches.element_spec), 1
    if not all(spec.shape.is_fully_defined() for spec in specs):
        some = subject.batches.take(_SAMPLED_BATCHES)
        shapes = len({str([each.shape for each in tf.nest.flatten(batch)]) for batch in some})
    if shapes > _MOST_SHAPES or any(spec.shape[0] is None for spec in specs):
        raise Failure(
            "The training batches have no static shape, and XLA compiles for each anew. Batch "
            f"with drop_remainder=True, and pad to one length or to {_MOST_SHAPES} at most."
        )
    step = tf.function(subject.trained.train_step.step, jit_compile=True, autograph=False)
    try:
        with standard_ops():
            compiler_ir = step.experimental_get_compiler_ir(subject.batch)
        is_dynamic = "<=" in compiler_ir("hlo")
        compiler_ir("optimized_hlo")
    except (ValueError, tf.errors.OpError) as error:
        raise Failure(
            f"XLA refuses the step: {first_line(error)} Move string ops and tf.py_function into "
            "the input_fn."
        ) from None
    if is_dynamic:
        raise Failure(
            "A shape in the step depends on the data, as after boolean_mask, unique or where. "
            "Keep the shape and multiply by a mask, with Weighted."
        )
    return "with static shapes" + (f", {shapes} of them" if shapes > 1 else "")


def step_stays_on_gpu(subject: Subject) -> str:
    if not gpu_kernels.are_listed():
        raise Inapplicable("this build of TensorFlow has no GPU kernels to look up")
    _require_dense_numbers(subject, "so the host does a part of the step")
    parts = subject.experiment.params.gradient_accumulation_steps
    sent = subject.trained.feed.training(subject.train_input_fn, 0)

    def step(batch: Batch) -> Any:
        return subject.trained.train_step.step(batch.expanded_by(sent.expand))

    with standard_ops():
        count, faults = gpu_audit.audit(step, sent.element_spec, parts)
    if faults:
        shown = " ".join(map(str, faults[:_FAULTS_SHOWN]))
        raise Failure(f"A GPU would wait for the host at {len(faults)} of {count:,} ops. {shown}")
    return f"{count:,} ops have kernels, and no batch returns to the host"


CHECKS: dict[str, Callable[[Subject], str]] = {
    "the command runs what you import": command_runs_imported_functions,
    "the loss falls on one batch": loss_falls,
    "every variable gets a gradient": gradients_reach_everything,
    "one replica equals two": replicas_agree,
    "resumed equals unbroken": resume_is_exact,
    "evaluation counts every example": evaluation_counts_everything,
    "the export equals predict": export_equals_predict,
    "the step compiles under XLA": step_compiles,
    "the step stays on a GPU": step_stays_on_gpu,
}


def _flat(variables: list[keras.Variable]) -> np.ndarray:
    return np.concatenate([variable.numpy().ravel() for variable in variables])


def _drops_remainder(subject: Subject) -> bool:
    batches = subject.trained.feed.stacked(subject.eval_input_fn, ModeKeys.EVAL)
    return bool(batches.element_spec.mask.shape.is_fully_defined())


def _count_rows(subject: Subject, count: int) -> int:
    input_fn, params = subject.eval_input_fn, subject.experiment.params
    contexts = (InputContext(params.seed, 0, index, count) for index in range(count))
    shards = (
        input_fn(**wanted(input_fn, mode=ModeKeys.EVAL, params=params, context=context))
        for context in contexts
    )
    return sum(int(rows.count(batch)) for shard in shards for batch in shard)
