"""Loads initial weights from another run."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from official.utils import files
from official.utils.errors import InputError
from official.utils.training.contract import Networks
from official.utils.training.weights import checkpoints, old_checkpoints, trained_run
from official.utils.training.weights.checkpoints import Values, inference_weights
from official.utils.training.weights.layer_state import Adapted, adapted_in
from official.utils.training.weights.names import layers_of, named_weights, own_weights

_log = logging.getLogger(__name__)

_MOST_NAMED = 10


@dataclass(frozen=True)
class WarmStart:
    """Initialises networks from `source`. Every weight outside the head must match, or none loads.

    The head is a network's last layer with weights.
    """

    source: str
    """The run folder, checkpoint or `zoo:` name to load from."""
    reset_head: bool | None = None
    """Whether to reset the head. If it does not fit, None resets it and False raises an error."""
    read: Callable[[], Values] | None = None
    """Returns the weights by "network/layer/weight", for a source in another format."""
    heads: tuple[str, ...] = ()
    """Prefixes of weight names that mark the heads, in place of the last layer.

    Each head is reset on its own, and the source may have one that the model lacks.
    """
    names: Mapping[str, str] | None = None
    """For a checkpoint of tf.estimator: the "network/layer/weight" for each old variable's name."""

    @classmethod
    def whole(cls, params: Any, main: str) -> "WarmStart | None":
        """The initial weights that `params` name, for a `main` whose networks have no head."""
        source = params.pretrained_model_checkpoint_path
        if run := trained_run.TrainedRun.find(source):
            run.refuse_other_mains("pretrained_model_checkpoint_path", main)
        return cls(source, reset_head=False) if source else None

    def apply(self, state: Any) -> bool:
        """Loads the weights into an Estimator's `TrainState`. Returns whether none was reset."""
        chosen = self._choose(state.networks, {each.name for each in state.updates})
        state.assign_weights(chosen)
        return chosen.keys() >= state.weights.keys()

    def load_into(self, networks: Networks) -> None:
        """Loads the weights directly into networks that no Estimator holds."""
        Adapted(networks).assign(named_weights(networks), self._choose(networks, networks))

    def _choose(self, networks: Networks, trained: Iterable[str]) -> Values:
        stored = self.read() if self.read else self._read_checkpoint(networks)
        weights = named_weights(networks)
        fitting = {
            name
            for name, variable in weights.items()
            if name in stored and stored[name].shape == tuple(variable.shape)
        }
        heads = [{name for name in weights if name.startswith(each)} for each in self.heads]
        if not heads and self.reset_head is not False:
            heads = [_last_layers(networks, trained)]
        reset = {
            name
            for head in heads
            if self.reset_head or (self.reset_head is None and not head <= fitting)
            for name in head
        }
        wanted = [name for name in weights if name not in reset]
        missing = [name for name in wanted if name not in fitting]
        ours = tuple(f"{name}/" for name in networks)
        extra = sorted(name for name in stored if name.startswith(ours) and name not in weights)
        # Every weight of a ResNet-20 is in a ResNet-56 too, and still they do not belong together.
        unused = [name for name in extra if not name.startswith(self.heads)]
        if missing or unused:
            run = trained_run.TrainedRun.find(os.fspath(self.source))
            head = _last_layers(networks, networks)
            is_head = not unused and all(n in head or n.startswith(self.heads) for n in missing)
            raise InputError(
                f"{self.source} does not fit this model: {len(wanted) - len(missing)} variables "
                f"matched, {len(missing)} missing or of another shape, {len(unused)} unused, "
                f"such as {(missing + unused)[0]}"
                + (f". It was written by {run.record.author}" if run else "")
                + (". It has no head for these labels, and only training starts one" * is_head)
            )
        other_heads = [each for each in self.heads if any(name.startswith(each) for name in extra)]
        _log.info(
            "Warm start from %s: %d variables loaded, 0 missing, %d reset%s%s",
            *(self.source, len(wanted), len(reset)),
            f" ({', '.join(sorted(reset))})" if 0 < len(reset) <= _MOST_NAMED else "",
            f", {len(extra)} unused ({', '.join(other_heads)})" if extra else "",
        )
        return {name: stored[name] for name in wanted} | adapted_in(stored)

    def _read_checkpoint(self, networks: Networks) -> Values:
        source = trained_run.checkpoint_of(os.fspath(self.source))
        if not (files.is_dir(source) or files.exists(f"{checkpoints.locate(source)}.index")):
            raise InputError(f"{source} is neither a run folder nor a checkpoint")
        if old := old_checkpoints.find(source):
            return old_checkpoints.weights(old, networks, self.names)
        if self.names is not None:
            raise InputError(f"names are for a checkpoint of tf.estimator, and {source} is none")
        values = checkpoints.load(source)[1]
        return inference_weights(values) | adapted_in(values)


def _last_layers(networks: Networks, trained: Iterable[str]) -> set[str]:
    """The weights of the last layer of each network that is being trained."""
    names = {id(variable): name for name, variable in named_weights(networks).items()}
    head = set()
    for network in (networks[name] for name in trained if networks[name].trainable_variables):
        last = id(network.trainable_variables[-1])
        for layer in layers_of(network):
            own = [id(variable) for variable in own_weights(layer)]
            head |= {names[each] for each in own if last in own}
    return head
