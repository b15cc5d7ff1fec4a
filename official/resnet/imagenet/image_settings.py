"""The groups of settings that only the ImageNet recipe has, and its named recipes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from official.models import applications
from official.models.resnet import Architecture, imagenet_architecture
from official.resnet.classifier import hub, mlperf_rules, options
from official.resnet.classifier.optimization import SGD_SETTINGS
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.preprocessing import CHANNEL_MEANS, UNCROPPED, Preprocessing
from official.resnet.networks import NETWORKS, Network, PixelScale, Task, require_resnet
from official.utils import Group, InputError, RunSettings, Scope, setting
from official.utils.data.datasets import sources
from official.utils.data.images import labels, pictures
from official.utils.data.images.transforms import Augment
from official.utils.flags.fields import Listed, Path, free
from official.utils.training import transfer
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

Share = Annotated[float, Field(gt=0, le=1)]
NUM_IMAGES = {"train": 1_281_167, "validation": 50_000}
_ALL_LAYERS = {"freeze_batch_norm": True, "across_epochs": True, "crop_area": (0.7, 1.0)}
"""A fitted head goes with the batch statistics that it was fitted under, so those stay."""
RECIPES: Mapping[str, Mapping[str, Any]] = {
    "mlperf": mlperf_rules.RECIPE,
    transfer.NAME: transfer.RECIPE | _ALL_LAYERS | {"optimizer": "adamw", "lr_schedule": "cosine"},
    "tpu": {
        "batch_size": 1024,
        "base_learning_rate": 0.1,
        "nesterov": True,
        "decay_points": (30 / 90, 60 / 90, 80 / 90),
        "dtype": "bf16",
        "iterations_per_loop": 1251,
    },
}
SMALL = {
    "resnet_size": 18,
    "image_size": 40,
    "batch_size": 8,
    "train_steps": 100,
    "use_synthetic_data": True,
}
"""The settings under which `python -m official check` is quick."""
CHOICES = {
    "--network": [*NETWORKS, "MODULE:FUNCTION", *applications.NAMES],
    "--pretrained_model_checkpoint_path": hub.TESTED,
}
"""What `python -m official list` shows."""
_OF_A_SCHEDULE = {"mix_up", "warm_up", "warmup_epochs", "lr_schedule", "ema_decay"}


def _of_model(default: Any, help: str, *aliases: str, flag: bool = True) -> Any:
    return setting(default, help, *aliases, scope=Scope.MODEL, flag=flag)


@dataclass(frozen=True, kw_only=True)
class ImagenetNetwork(Network):
    """A network for images of any size, with the view of them that its weights expect."""

    takes_hub_weights: ClassVar[bool] = True
    input_settings: ClassVar[tuple[str, ...]] = (
        *("image_size", "crop_fraction", "framing", "resize_method", "pixel_mean", "pixel_std"),
        *("bit_depth", "crop_area", "multi_label", "class_ids", "label_names"),
    )

    image_size: Annotated[int, Field(ge=32, le=4096)] = _of_model(
        224, "The height and width of the network's input, in pixels."
    )
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] = _of_model(
        0.875, "The fraction of an image's short side that evaluation's centre crop keeps."
    )
    framing: Literal["centre", "torchvision", "stretch", "whole"] = _of_model(
        "centre",
        "How evaluation makes an image square: centre crops it, torchvision does so with that "
        "library's rounding, and stretch resizes all of it. whole does too, and gives training "
        "crops the image's shape. A main chooses whole if many of your images are long.",
    )
    bit_depth: Annotated[int, Field(ge=8, le=16)] = _of_model(
        pictures.FULL_DEPTH,
        "How many bits the data in 16-bit files has, such as 12. A main finds that out from the "
        "brightest value in your images.",
    )
    resize_method: Literal["bilinear", "pil_bilinear", "pil_bicubic"] = _of_model(
        "bilinear",
        "How images are resized: bilinear, or pil_bilinear or pil_bicubic to do as Pillow does.",
    )
    pixel_mean: Annotated[tuple[float, float, float], Listed] = _of_model(
        CHANNEL_MEANS, "Subtract these from the red, green and blue values, which go from 0 to 255."
    )
    pixel_std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], Listed] = _of_model(
        (1.0, 1.0, 1.0),
        "Divide each colour channel by this, on the same scale, after subtracting pixel_mean.",
    )
    torch_layout: bool = _of_model(
        False, "Pad the max-pool and place the projection shortcuts as PyTorch's ResNets do."
    )
    crop_area: Annotated[tuple[Share, Share], Listed] = setting(
        (0.05, 1.0),
        "The least and the most of an image's area that a training crop has. With 1,1, training "
        "sees what evaluation would.",
    )
    multi_label: bool = _of_model(
        False, "Let an image in a table have any number of labels, each with its own probability."
    )
    class_ids: tuple[str, ...] = _of_model(
        (), "The id of each class in the data, such as its folder's name.", flag=False
    )
    image_bytes_as_serving_input: bool = free(
        False, "Make the export's main signature take image files rather than pixels."
    )

    def validate(self, settings: RunSettings) -> None:
        super().validate(settings)
        require_resnet(settings, "torch_layout")
        if settings.recipe == transfer.NAME and settings.compression.is_on:
            raise InputError("compress the result of --recipe transfer in a second run")
        if self.crop_area[0] > self.crop_area[1]:
            raise InputError(f"crop_area is the least and then the most; got {self.crop_area}")
        settings.require_effect(
            crop_fraction=(self.framing not in UNCROPPED, "a framing that crops"),
            keep_best=(not settings.compression.is_on, "a run without compression"),
        )

    def defaults_for(self, network: str) -> dict[str, Any]:
        if network not in applications.NAMES:
            return {}
        mean, std = applications.pixel_scaling(network)
        return {"pixel_mean": mean, "pixel_std": std}

    def preprocessing(self, mirror: bool = True, augment: Augment | None = None) -> Preprocessing:
        view = (self.image_size, self.crop_fraction, self.resize_method)
        return Preprocessing(
            *view, *self.pixel_scale, self.framing, self.crop_area, mirror, self.bit_depth, augment
        )

    @property
    def architecture(self) -> Architecture:
        layout = self.torch_layout
        return imagenet_architecture(self.resnet_size, torch_layout=layout, **self.resnet_options)

    @property
    def input_size(self) -> int:
        return self.image_size

    @property
    def pixel_scale(self) -> PixelScale:
        return PixelScale(tuple(self.pixel_mean), tuple(self.pixel_std))

    @property
    def task(self) -> Task:
        return Task(list(self.class_ids or self.label_names), self.multi_label)


@dataclass(frozen=True, kw_only=True)
class ImagesAndLabels(Group):
    """Where the images and their labels are, and how classes are balanced."""

    help_topic: ClassVar[str] = "Images and labels"
    main_only: ClassVar[tuple[str, ...]] = ("labels_file",)
    input_settings: ClassVar[tuple[str, ...]] = (
        *("dataset", "skip_unreadable_images", "validation_labels", "path_column", "label_column"),
        *("class_balance", "num_label_classes", "across_epochs", "image_dir"),
    )
    ignored: ClassVar[Mapping[str, str]] = {
        "num_cores": "every core of the TPU is used",
        "num_train_images": "the images are counted",
        "num_eval_images": "the images are counted",
        "skip_host_call": "summaries are written between calls",
        "transpose_input": "images are always fed channels-last",
        "use_cache": "images are never held in memory",
    }

    dataset: str | None = setting(
        None,
        "Read the TensorFlow Datasets set that is named as tfds:NAME, from data_dir if that is "
        "given.",
    )
    labels_file: Path | None = free(
        None,
        "A UTF-8 file of up to 16 MiB that names the classes. Each line has a class's id, such as "
        "its folder's name, and optionally a tab or a space and a readable name.",
    )
    skip_unreadable_images: bool = free(
        False, "Leave out images that do not decode, and count them, instead of stopping."
    )
    validation_labels: Path | None = free(
        None, "A file with each image's name and class, for a validation folder that is flat."
    )
    image_dir: Path | None = free(
        None, "The folder in or below which a table's images are. Unset: the table's own folder."
    )
    path_column: str | None = setting(
        None, "The column of a table that holds the image's path. Unset: path, file or the like."
    )
    label_column: str | None = setting(
        None, "The column of a table that holds the label. Unset: label, class or the like."
    )
    class_balance: Literal["none", "weights", "sampling"] = setting(
        "none",
        "How to make up for uneven classes: weights in the loss, sampling each class equally "
        "often, or none. With fit_head, it is weights unless you choose.",
    )
    class_counts: tuple[int, ...] = free(
        (), "The number of training images in each class, for its weight.", flag=False
    )
    num_label_classes: PositiveInt | None = setting(
        None,
        "Require the data to have this many classes. 1000 drops the background class of "
        "ImageNet's shards.",
    )
    across_epochs: bool = setting(
        False, "Fill an epoch's last batch from the next epoch, instead of leaving it out."
    )

    def validate(self, settings: RunSettings) -> None:
        if self.dataset and not self.dataset.startswith(sources.TFDS_PREFIX):
            raise InputError(f"dataset must be tfds:NAME; got {self.dataset!r}. See --data_dir")
        needs_one_label = (not settings.multi_label, "one label for each image")
        settings.require_effect(
            dataset=(not settings.use_synthetic_data, "real data"),
            label_delimiter=(settings.multi_label, "multi_label"),
            **dict.fromkeys(("class_balance", "enable_kd", "labels_file"), needs_one_label),
        )
        count, names = self.num_label_classes, settings.label_names
        if count and count != len(names) and names == labels.UNNAMED_IMAGENET:
            object.__setattr__(settings, "label_names", labels.numbered(count))

    def class_weights(self) -> list[float] | None:
        """With these, each class counts alike in training, and an image's mean weight is 1."""
        if self.class_balance != "weights":
            return None
        if not (counts := self.class_counts):
            raise InputError(
                "class_balance=weights needs the size of each class, which only a main counts. "
                "Use recipe.run, or give the sizes in params as class_counts"
            )
        share = sum(counts) / sum(map(bool, counts))
        return [share / (count or share) for count in counts]


def implied(settings: ResNetSettings, in_model_dir: bool) -> dict[str, Any]:
    """Initial weights bring their architecture, and MLPerf's batch size its hyperparameters."""
    if not (in_model_dir and TrainedRun.resumed_by(settings)):  # a run keeps the scale that it has
        _require_scale_to_255(settings.pixel_mean, settings.pixel_std)
    if settings.fine_tune and not settings.fit_head and implied_in_main(settings).get("fit_head"):
        _log.warning(
            "a main would first fit the head to the data, and here it starts from zero. Use "
            "recipe.run for that, or give a learn_rate"
        )
    trains_mlperf = settings.recipe == "mlperf" and not settings.eval_only
    tuned = mlperf_rules.at_reference_point(settings) if trains_mlperf else {}
    return tuned | options.implied(settings, in_model_dir)


def implied_in_main(settings: ResNetSettings) -> Mapping[str, Any]:
    """`fine_tune` fits the head, unless the user has tuned its training.

    The fit does the work, so the run then takes one step, unless a setting asks for more. Such
    steps are gentle whatever the scale of the features, since AdamW does not see that.
    """
    if settings.eval_only:
        return {}
    if settings.recipe == transfer.NAME:
        return {} if settings.multi_label else {"class_balance": "weights"}
    if not settings.fine_tune:
        return _for_unfreezing(settings)
    has_optimizer = settings.given & {*SGD_SETTINGS, "optimizer"} or settings.recipe
    is_tuned = has_optimizer or settings.learn_rate or settings.compression.is_on
    is_decided = "fit_head" in settings.given or TrainedRun.resumed_by(settings)
    if not (settings.fit_head if is_decided else not is_tuned):
        return {}
    found = {"fit_head": True, "across_epochs": True, "crop_area": (0.5, 1.0)}
    is_longer = settings.given & (transfer.OF_A_LONGER_RUN | _OF_A_SCHEDULE)
    found |= {} if is_longer else {"train_steps": 1}
    found |= {} if has_optimizer else {"optimizer": "adamw", "learn_rate": 1e-4}
    return found | ({} if settings.multi_label else {"class_balance": "weights"})


def _for_unfreezing(settings: ResNetSettings) -> Mapping[str, Any]:
    """A run from a `fine_tune` run sees the data as that did, and cannot end worse than it."""
    run = TrainedRun.find(settings.pretrained_model_checkpoint_path)
    if not (run and run.settings.get("fine_tune")) or settings.compression.is_on:
        return {}
    names = ["crop_area", "mirror", *([] if settings.multi_label else ["class_balance"])]
    found = {name: run.settings[name] for name in names if name in run.settings}
    return found | {"freeze_batch_norm": True, "keep_best": True}


def _require_scale_to_255(mean: tuple[float, ...], std: tuple[float, ...]) -> None:
    for name, values, are_fractions in (
        ("pixel_mean", mean, 0 < max(mean) <= 1),
        ("pixel_std", std, max(std) < 1),
    ):
        if are_fractions or not all(0 <= each <= 255 for each in values):
            given, scaled = (",".join(f"{by * each:g}" for each in values) for by in (1, 255))
            advice = f". For a scale from 0 to 1, that is {scaled}" if are_fractions else ""
            raise InputError(f"{name} is on the scale of pixels from 0 to 255; got {given}{advice}")
