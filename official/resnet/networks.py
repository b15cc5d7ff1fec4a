"""The image networks that `--network` chooses from, on CIFAR-10 and ImageNet alike.

To add one, write a function in models/ that returns a Keras model from images to logits, and give
it a line in NETWORKS. It is passed `num_classes`, `image_size`, any setting that it has a parameter
for, and the entries of `--network_options`. A user's own MODULE:FUNCTION is called in the same way.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import keras
from pydantic import BeforeValidator, Field, PositiveInt

from official.models import applications
from official.models.fast_net import fast_net
from official.models.resnet import Architecture, DataFormat, ResNet, cifar_architecture
from official.models.vit import vision_transformer
from official.utils import Group, InputError, Networks, RunSettings, Scope, setting
from official.utils.data.input_fn import wanted
from official.utils.flags.fields import Fraction
from official.utils.flags.overrides import parse_params_override
from official.utils.flags.settings import suggestion
from official.utils.run.records.model_code import import_given

Depth = Annotated[int, Field(gt=0, le=2000)]
Options = Annotated[
    dict[str, Any],
    BeforeValidator(
        lambda v: parse_params_override(v, "network_options") if isinstance(v, str) else v
    ),
]
Builder = Callable[..., keras.Model]


class PixelScale(NamedTuple):
    """What is subtracted from red, green and blue, and what they are then divided by."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Task(NamedTuple):
    """What the outputs of a network mean."""

    classes: list[str]
    multi_label: bool = False


NETWORK = "resnet"
"""The network's name in checkpoints and in the dicts of networks, whatever its architecture."""
FAST_WIDTHS, FAST_DEPTH = (32, 128, 128), 2
FAST_PIXEL_SCALE = PixelScale((125.3, 123.0, 113.6), (63.1, 62.2, 66.6))  # of CIFAR-10's images


def _resnet(
    architecture: Architecture, num_classes: int, data_format: DataFormat | None
) -> keras.Model:
    make = partial(ResNet, architecture, num_classes=num_classes, data_format=data_format)
    if not (pruned := architecture.filters):
        return make()
    with suppress(ValueError):  # from adding branches of different widths
        network = make()
        if {each.name for each in network.layers if hasattr(each, "filters")} == {*pruned}:
            return network
    raise InputError(
        "leave out resnet_size, resnet_version and resnet_d: the pruned network has others"
    )


def _fast(
    num_classes: int,
    bn_momentum: float,
    fast_widths: Sequence[int] = FAST_WIDTHS,
    fast_depth: int = FAST_DEPTH,
) -> keras.Model:
    return fast_net(fast_widths, fast_depth, num_classes=num_classes, bn_momentum=bn_momentum)


NETWORKS: dict[str, Builder] = {
    "resnet": _resnet,
    "fast": _fast,
    "vit": vision_transformer,
}


@dataclass(frozen=True, kw_only=True)
class Network(Group):
    """The network and its classes. Its input and its ResNet are those of CIFAR-10."""

    help_topic: ClassVar[str] = "The network and its input"
    names_of_code: ClassVar[tuple[str, ...]] = ("network",)
    takes_hub_weights: ClassVar[bool] = False

    network: str = setting(
        "resnet",
        f"The architecture: {', '.join(NETWORKS)}, a name in keras.applications such as "
        "MobileNetV2, or MODULE:FUNCTION for your own. On CIFAR-10, fast trains with Muon.",
        scope=Scope.MODEL,
    )
    network_options: Options | None = setting(
        None, "Arguments of the network that have no flag, as a=1,b=2.", scope=Scope.MODEL
    )
    resnet_size: Depth = setting(
        50,
        "The ResNet's depth in layers: 6n+2 on CIFAR-10, and 18, 34, 50, 101, 152 or 200 on "
        "ImageNet.",
        "rs",
        "resnet_depth",
        scope=Scope.MODEL,
    )
    resnet_version: Annotated[int, Field(ge=1, le=2)] = setting(
        1,
        "1 for the original residual blocks, or 2 for pre-activation blocks.",
        "rv",
        "version",
        "v",
        scope=Scope.MODEL,
    )
    data_format: Literal["channels_first", "channels_last"] | None = setting(
        None,
        "The layout of the images inside the network during training: channels_first or "
        "channels_last. Unset: channels_last.",
        "df",
        scope=Scope.FREE,
    )
    resnet_d: bool = setting(
        False,
        "Use ResNet-D's stem of three small convolutions and its average-pooling shortcuts.",
        scope=Scope.MODEL,
    )
    fine_tune: bool = setting(
        False, "Freeze the network's body, and train only its last layer.", "ft"
    )
    freeze_batch_norm: bool = setting(
        False, "Leave batch norm's statistics, scales and offsets as the initial weights have them."
    )
    bn_momentum: Fraction = setting(
        0.9, "The share of batch norm's moving statistics that each step keeps."
    )
    label_names: tuple[str, ...] = setting(
        (), "The name of each class, in the order of the outputs.", scope=Scope.MODEL, flag=False
    )
    pruned_filters: dict[str, PositiveInt] | None = setting(
        None,
        "The number of filters that each convolution has left after pruning.",
        scope=Scope.MODEL,
        flag=False,
    )

    def validate(self, settings: RunSettings) -> None:
        try:
            offered = offered_by(settings)
        except ValueError as error:  # a depth that no ResNet has
            raise InputError(str(error)) from None
        _require_known(self.network, offered, self.network_options or ())
        require_resnet(settings, "resnet_size", "resnet_version", "resnet_d", "data_format")

    def with_values(self, stored: Mapping[str, Any]) -> Self:
        """The network that a run's stored settings describe."""
        return replace(self, **{name: stored[name] for name in vars(self) if name in stored})

    def defaults_for(self, network: str) -> dict[str, Any]:
        """The settings that a network needs unless the user gives others."""
        return {}

    @property
    def architecture(self) -> Architecture:
        return cifar_architecture(self.resnet_size, **self.resnet_options)

    @property
    def resnet_options(self) -> dict[str, Any]:
        return {
            "version": self.resnet_version,
            "bn_momentum": self.bn_momentum,
            "resnet_d": self.resnet_d,
            "filters": self.pruned_filters,
        }

    @property
    def input_size(self) -> int:
        return 32

    @property
    def pixel_scale(self) -> PixelScale | None:
        """None if each image is standardised by its own mean and deviation."""
        return FAST_PIXEL_SCALE if self.network == "fast" else None

    @property
    def task(self) -> Task:
        return Task(list(self.label_names))


def require_resnet(settings: RunSettings, *names: str) -> None:
    """Refuses these settings if they were given for a network that does not take them."""
    taken = inspect.signature(_builder(settings.network)).parameters
    for name in names:
        is_taken = name in taken or ("architecture" in taken and name != "data_format")
        settings.require_effect_if_given(**{name: (is_taken, "--network resnet")})


def offered_by(settings: RunSettings) -> dict[str, Any]:
    """The values that a network's function can ask for by name."""
    network: Network = settings.classifier
    return settings.as_dict() | {
        "image_size": network.input_size,
        "architecture": network.architecture,
        "num_classes": len(network.label_names),
    }


def networks(params: RunSettings) -> Networks:
    """Builds the network that `params.network` names."""
    return {NETWORK: build(params.network, offered_by(params), params.network_options or {})}


def build(name: str, offered: Mapping[str, Any], options: Mapping[str, Any]) -> keras.Model:
    """Calls the network's function with `options`, and with those of `offered` that it names."""
    builder = _builder(name)
    if name == "resnet":
        return builder(**wanted(builder, **offered))
    try:
        network = builder(**wanted(builder, **offered), **options)
    except (ValueError, TypeError) as error:
        if ":" in name:  # its author needs the traceback
            raise
        raise InputError(f"the network {name} cannot be built: {error}") from None
    _require_logits(name, network, offered["image_size"], offered["num_classes"])
    return network


def _require_known(name: str, offered: Collection[str], options: Collection[str]) -> None:
    """Refuses a name that is no network's, and options that its function does not take."""
    parameters = inspect.signature(_builder(name)).parameters
    if name in applications.NAMES:
        known = applications.options_of(name)
    elif any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return
    else:
        known = [each for each in parameters if each not in offered]
    if unknown := [each for each in options if each not in known]:
        raise InputError(
            f"network_options has {unknown[0]!r}, but the {name} network takes "
            f"{', '.join(known) or 'no options'}"
        )


def _builder(name: str) -> Builder:
    if name in NETWORKS:
        return NETWORKS[name]
    if name in applications.NAMES:
        return partial(applications.classifier, name)
    module, _, function = name.rpartition(":")
    if not module:
        raise InputError(
            f"network should be one of {', '.join(NETWORKS)}, a name in keras.applications, or "
            f"MODULE:FUNCTION; got {name!r}{suggestion(name, [*NETWORKS, *applications.NAMES])}"
        )
    builder = getattr(import_given(module), function, None)
    if not (callable(builder) and wanted(builder, num_classes=0)):
        raise InputError(f"network {name}: {module} has no function {function}(num_classes)")
    return builder


def _require_logits(name: str, network: Any, size: int, num_classes: int) -> None:
    """It builds a network that was given no input."""
    if not isinstance(network, keras.Layer):
        raise InputError(f"network {name} must return a Keras model; got {type(network).__name__}")
    if name in NETWORKS or name in applications.NAMES:
        return
    shape = getattr(network(keras.Input((size, size, 3))), "shape", None)
    if shape != (None, num_classes):
        raise InputError(f"network {name} must give logits of (None, {num_classes}); got {shape}")
    last = network.layers[-1] if getattr(network, "layers", None) else network
    squashes = (keras.activations.softmax, keras.activations.sigmoid)
    if isinstance(last, keras.layers.Softmax) or getattr(last, "activation", None) in squashes:
        raise InputError(f"network {name} must give logits; remove the activation of {last.name}")
