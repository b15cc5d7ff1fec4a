"""Initial weights from another run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from official.utils import files
from official.utils.errors import InputError
from official.utils.training import checkpoints
from official.utils.training.state import (
    TrainState,
    Values,
    inference_weights,
    layers_of,
    own_weights,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    """Loads a network's body whole or not at all. Its head is its last layer with weights."""

    source: str
    """A run folder or a checkpoint."""
    reset_head: bool | None = None
    """None resets it only if it does not fit; False makes that an error."""
    read: Callable[[], Values] | None = None
    """For a source in another format: gives its weights by "network/layer/weight"."""

    def apply(self, state: TrainState) -> None:
        stored = self.read() if self.read else self._read_checkpoint()
        fitting = {
            name
            for name, variable in state.weights.items()
            if name in stored and stored[name].shape == tuple(variable.shape)
        }
        head = _head(state)
        reset = self.reset_head or (self.reset_head is None and not head <= fitting)
        wanted = [name for name in state.weights if not (reset and name in head)]
        missing = [name for name in wanted if name not in fitting]
        networks = tuple(f"{name}/" for name in state.networks)
        # Every weight of a ResNet-20 is in a ResNet-56 too, and still they do not belong together.
        unused = [
            name for name in stored if name.startswith(networks) and name not in state.weights
        ]
        if missing or unused:
            raise InputError(
                f"{self.source} does not fit this model: {len(wanted) - len(missing)} variables "
                f"matched, {len(missing)} missing or of another shape, {len(unused)} unused, "
                f"such as {(missing + sorted(unused))[0]}"
            )
        state.assign_weights({name: stored[name] for name in wanted})
        _log.info(
            "Warm start from %s: %d variables loaded, 0 missing, %d reset%s",
            self.source,
            len(wanted),
            len(head) if reset else 0,
            f" ({', '.join(sorted(head))})" if reset else "",
        )

    def _read_checkpoint(self) -> Values:
        path = checkpoints.locate(self.source)
        if not files.exists(f"{path}.index"):
            raise InputError(f"{self.source} is neither a run folder nor a checkpoint")
        return inference_weights(checkpoints.read(path))


def _head(state: TrainState) -> set[str]:
    """The weights of the last layer of each network that is being trained."""
    names = {id(variable): name for name, variable in state.weights.items()}
    head = set()
    for update in state.updates:
        network = state.networks[update.name]
        last = id(network.trainable_variables[-1])
        for layer in layers_of(network):
            own = [id(variable) for variable in own_weights(layer)]
            head |= {names[each] for each in own if last in own}
    return head
