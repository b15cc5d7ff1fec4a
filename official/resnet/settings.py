"""The settings that the CIFAR-10 and ImageNet recipes share."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from official.models import applications
from official.models.resnet import Architecture, cifar_architecture
from official.resnet import networks
from official.utils import InputError, RunSettings, Scope, setting
from official.utils.flags.fields import Beta, Fraction, Listed
from official.utils.flags.overrides import parse_params_override

CIFAR_SIZE = 32
Depth = Annotated[int, Field(gt=0, le=2000)]
DecayPoints = Annotated[tuple[Fraction, ...], Listed]
Options = Annotated[
    dict[str, Any],
    BeforeValidator(
        lambda v: parse_params_override(v, "network_options") if isinstance(v, str) else v
    ),
]
_OF_RESNETS = ("resnet_size", "resnet_version", "resnet_d", "data_format")
OF_SGD = ("enable_lars", "base_learning_rate", "momentum", "nesterov")
"""The settings that show that a user wants SGD or LARS."""


@dataclass(frozen=True, kw_only=True)
class ResNetSettings(RunSettings):
    """The network, the optimizer and the schedule of an image classifier."""

    help_topic: ClassVar[str] = "The optimizer, its schedule and the input"
    common_flags: ClassVar[tuple[str, ...]] = (
        *("data_dir", "model_dir", "recipe", "num_gpus", "network", "resnet_size", "batch_size"),
        *("train_epochs", "pretrained_model_checkpoint_path", "fine_tune", "eval_only"),
        "clean",
    )
    names_of_code: ClassVar[tuple[str, ...]] = ("network",)

    network: str = setting(
        "resnet",
        f"The architecture: {', '.join(networks.NETWORKS)}, a name in keras.applications such as "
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
    bn_momentum: Fraction = setting(
        0.997, "The share of batch norm's moving statistics that each step keeps."
    )
    optimizer: Literal["sgd", "adamw"] = setting(
        "sgd",
        "The optimizer: sgd, with momentum, or adamw, whose weight_decay is decoupled from the "
        "loss. A ViT takes adamw unless you choose.",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "Multiply the learning rate by this for each block between a layer and the head."
    )
    momentum: Beta = setting(0.9, "The momentum of SGD or LARS.")
    weight_decay: NonNegativeFloat = setting(
        1e-4, "The strength of L2 regularisation: the loss gains this times sum(w^2) / 2.", "wd"
    )
    nesterov: bool = setting(False, "Use Nesterov's form of momentum.")
    enable_lars: bool = setting(
        False, "Train with the LARS optimizer, whose learning rate decays as a polynomial.", "el"
    )
    learn_rate: PositiveFloat | None = setting(
        None,
        "The peak learning rate, which is not scaled by the batch size.",
        "lr",
        "learning_rate",
    )
    base_learning_rate: PositiveFloat | None = setting(
        None, "The peak learning rate for a batch of 256. It is scaled in proportion to batch_size."
    )
    lr_schedule: Literal["step", "cosine", "polynomial", "linear"] | None = setting(
        None,
        "How the learning rate decays: step, cosine, polynomial or linear. Unset: step, or "
        "polynomial for LARS.",
    )
    enable_cos: bool = setting(
        False, "Decay the learning rate as a cosine, as --lr_schedule cosine does.", "ec"
    )
    cos_alpha: Fraction = setting(
        1e-4, "The cosine schedule's last learning rate, as a fraction of its peak.", "ca"
    )
    end_learning_rate: NonNegativeFloat = setting(
        1e-4, "The polynomial schedule's last learning rate."
    )
    decay_end_step: PositiveInt | None = setting(
        None,
        "The step at which the polynomial schedule reaches its last rate. Unset: the run's last.",
    )
    warm_up: bool | None = setting(
        None,
        "Raise the learning rate from zero over the first 5/90 of the run. Unset: on for ImageNet"
        " and for LARS.",
        "wu",
    )
    warmup_epochs: NonNegativeFloat | None = setting(
        None, "Raise the learning rate from zero over this many epochs."
    )
    label_smoothing: Fraction = setting(
        0.0, "Move this fraction of the target's probability evenly onto all classes.", "lsm"
    )
    mirror: bool = setting(True, "Mirror half of the training images from left to right.")
    mix_up: bool = setting(
        False, "Train on random blends of two examples and of their labels (mixup).", "mu"
    )
    mx_mode: Annotated[int, Field(ge=0, le=1)] = setting(
        0, "How mixup pairs examples: 0 with the batch shuffled, 1 with the batch reversed.", "mmd"
    )
    eval_batch_size: PositiveInt | None = setting(
        None,
        "The number of examples in one step of evaluation. Unset: batch_size.",
        scope=Scope.FREE,
    )
    decay_points: DecayPoints = setting(
        (), "The fractions of the run at which the step schedule divides the learning rate by ten."
    )
    num_parallel_calls: PositiveInt | None = setting(
        None,
        "How many batches of CIFAR-10, or images of ImageNet, to prepare at once.",
        *("npc", "datasets_num_parallel_batches"),
        scope=Scope.FREE,
    )
    label_names: tuple[str, ...] = setting(
        (), "The name of each class, in the order of the outputs.", scope=Scope.MODEL, flag=False
    )

    def validate(self) -> None:
        super().validate()
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.9; got {self.stop_threshold}")
        try:
            self.architecture  # noqa: B018
        except ValueError as error:
            raise InputError(str(error)) from None
        networks.require_known(self.network, self.offered_to_network, self.network_options or ())
        self.require_resnet(*_OF_RESNETS)
        if not self.eval_only:
            schedule = self.schedule_name
            self.require_effect(
                **dict.fromkeys(OF_SGD, (self.optimizer == "sgd", "--optimizer sgd"))
            )
            self.require_effect(
                base_learning_rate=(
                    not (self.learn_rate or self.enable_lars),
                    "SGD, and learn_rate unset",
                ),
                enable_cos=(self.lr_schedule in (None, "cosine"), "lr_schedule unset"),
                decay_points=(schedule == "step", "the step schedule"),
                cos_alpha=(schedule == "cosine", "the cosine schedule"),
                end_learning_rate=(schedule == "polynomial", "the polynomial schedule"),
                decay_end_step=(schedule == "polynomial", "the polynomial schedule"),
                warmup_epochs=(self.warm_up is not False, "warm_up"),
                nesterov=(not self.enable_lars, "SGD, not LARS"),
                mx_mode=(self.mix_up, "mix_up"),
            )

    def require_resnet(self, *names: str) -> None:
        """Refuses these settings if they were given for another network."""
        self.require_effect_if_given(
            **dict.fromkeys(names, (self.network == "resnet", "--network resnet"))
        )

    @property
    def offered_to_network(self) -> dict[str, Any]:
        """The values that a function in the table of networks can ask for by name."""
        facts = {"architecture": self.architecture, "num_classes": len(self.label_names)}
        return {"image_size": CIFAR_SIZE} | self.as_dict() | facts

    def suited_to(self, network: str) -> dict[str, Any]:
        """The defaults that another network than ours needs. It may come with the weights."""
        if network in applications.NAMES:
            mean, std = applications.pixel_scaling(network)
            scaling = {"pixel_mean": mean, "pixel_std": std} if "pixel_mean" in vars(self) else {}
            return scaling | {"bn_momentum": 0.9}  # since Keras's batch norm has no warm-up
        return {"optimizer": "adamw"} if network == "vit" and not self.given & {*OF_SGD} else {}

    def for_export(self) -> Self:
        """Exports keep their channels last, which is the only layout that every CPU can run."""
        return self.replace(data_format=None) if self.data_format == "channels_first" else self

    @property
    def architecture(self) -> Architecture:
        return self.build_architecture(**self.architecture_options)

    @property
    def architecture_options(self) -> dict[str, Any]:
        return {
            "version": self.resnet_version,
            "bn_momentum": self.bn_momentum,
            "resnet_d": self.resnet_d,
        }

    def build_architecture(self, **options: Any) -> Architecture:
        """CIFAR-10's network, unless a recipe has another."""
        return cifar_architecture(self.resnet_size, **options)

    @property
    def default_base_rate(self) -> float:
        """For a batch of 256."""
        return 0.2

    @property
    def warms_up_by_default(self) -> bool:
        return False

    @property
    def schedule_name(self) -> str:
        implied = "cosine" if self.enable_cos else "polynomial" if self.enable_lars else "step"
        return self.lr_schedule or implied

    @property
    def l2_in_loss(self) -> float:
        """LARS and AdamW apply the weight decay themselves."""
        return 0.0 if self.enable_lars or self.optimizer == "adamw" else self.weight_decay

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size or self.batch_size
