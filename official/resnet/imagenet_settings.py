"""The settings of the ImageNet recipe."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from official.models.resnet import Architecture, imagenet_architecture
from official.resnet import mlperf_rules
from official.resnet.compression import origins
from official.resnet.compression.settings import CompressionSettings
from official.resnet.imagenet_preprocessing import CHANNEL_MEANS, Preprocessing
from official.resnet.settings import OF_SGD, DecayPoints
from official.utils import InputError, Scope, setting
from official.utils.data import labels, sources
from official.utils.flags.fields import Listed, Path, Seed, free
from official.utils.training.trained_run import TrainedRun

_log = logging.getLogger(__name__)

Share = Annotated[float, Field(gt=0, le=1)]
_OF_ONE_LABEL = ("class_balance", "enable_kd", "labels_file")
NUM_IMAGES = {"train": 1_281_167, "validation": 50_000}


def _of_model(default: Any, help: str, *aliases: str, flag: bool = True) -> Any:
    return setting(default, help, *aliases, scope=Scope.MODEL, flag=flag)


@dataclass(frozen=True, kw_only=True)
class ImagenetSettings(CompressionSettings):
    """The settings of imagenet_main."""

    help_topic: ClassVar[str] = "Images and labels"
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "mlperf": mlperf_rules.RECIPE,
        "tpu": {
            "batch_size": 1024,
            "base_learning_rate": 0.1,
            "nesterov": True,
            "bn_momentum": 0.9,
            "decay_points": (30 / 90, 60 / 90, 80 / 90),
            "dtype": "bf16",
            "iterations_per_loop": 1251,
        },
    }
    main_only: ClassVar[tuple[str, ...]] = (*CompressionSettings.main_only, "fit_head")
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
        None, "A text file that names the classes: on each line, a class's id and then its name."
    )
    skip_unreadable_images: bool = free(
        False, "Leave out images that do not decode, and count them, instead of stopping."
    )
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "Of data that has no validation split, hold out this share of each class. Unset: 0.2.",
        "holdout",
    )
    split_seed: Seed = setting(0, "The seed that decides which images are held out.")
    validation_labels: Path | None = free(
        None, "A file with each image's name and class, for a validation folder that is flat."
    )
    path_column: str | None = setting(
        None, "The column of a table that holds the image's path. Unset: path, file or the like."
    )
    label_column: str | None = setting(
        None, "The column of a table that holds the label. Unset: label, class or the like."
    )
    multi_label: bool = _of_model(
        False, "Let an image in a table have any number of labels, each with its own probability."
    )
    label_delimiter: str | None = setting(
        None, "What stands between an image's labels. Unset: a comma, a semicolon or a bar."
    )
    class_balance: Literal["none", "weights", "sampling"] = setting(
        "none",
        "How to make up for uneven classes: weights in the loss, sampling each class equally "
        "often, or none. With fit_head, it is weights unless you choose.",
    )
    class_counts: tuple[int, ...] = free(
        (), "The number of training images in each class, for its weight.", flag=False
    )
    fit_head: bool = setting(
        False,
        "Before the first step, fit the last layer by logistic regression. fine_tune does so "
        "unless you give a learning rate or a setting of SGD.",
    )
    crop_area: Annotated[tuple[Share, Share], Listed] = setting(
        (0.05, 1.0),
        "The least and the most of an image's area that a training crop has. With 1,1, training "
        "sees what evaluation would.",
    )
    num_label_classes: PositiveInt | None = setting(
        None,
        "Require the data to have this many classes. 1000 drops the background class of "
        "ImageNet's shards.",
    )
    image_bytes_as_serving_input: bool = free(
        False, "Make the export's main signature take image files rather than pixels."
    )
    image_size: Annotated[int, Field(ge=32, le=4096)] = _of_model(
        224, "The height and width of the network's input, in pixels."
    )
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] = _of_model(
        0.875, "The fraction of an image's short side that evaluation's centre crop keeps."
    )
    framing: Literal["centre", "torchvision", "stretch"] = _of_model(
        "centre",
        "How evaluation makes an image square: centre crops it, torchvision does so with that "
        "library's rounding, and stretch resizes all of it.",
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
    across_epochs: bool = setting(
        False, "Fill an epoch's last batch from the next epoch, instead of leaving it out."
    )
    class_ids: tuple[str, ...] = _of_model(
        (), "The id of each class in the data, such as its folder's name.", flag=False
    )

    model_dir: Path = "runs/imagenet"
    train_epochs: PositiveInt | PositiveFloat = 90
    decay_points: DecayPoints = (30 / 90, 60 / 90, 80 / 90, 1.0)
    num_train_examples: PositiveInt | None = NUM_IMAGES["train"]
    label_names: tuple[str, ...] = labels.UNNAMED_IMAGENET

    def validate(self) -> None:
        super().validate()
        if self.dataset and not self.dataset.startswith(sources.TFDS_PREFIX):
            raise InputError(f"dataset must be tfds:NAME; got {self.dataset!r}. See --data_dir")
        self.require_effect(dataset=(not self.use_synthetic_data, "real data"))
        self.require_resnet("torch_layout")
        if self.crop_area[0] > self.crop_area[1]:
            raise InputError(f"crop_area is the least and then the most; got {self.crop_area}")
        self.require_effect(
            label_delimiter=(self.multi_label, "multi_label"),
            fit_head=(self.fine_tune, "fine_tune"),
            crop_fraction=(self.framing != "stretch", "another framing than stretch"),
            **dict.fromkeys(_OF_ONE_LABEL, (not self.multi_label, "one label for each image")),
        )
        if not self.class_ids:  # a run that has started has these, and keeps what it trained with
            self._require_pixel_scale()
        count = self.num_label_classes
        if self.label_names == labels.UNNAMED_IMAGENET and count not in (
            None,
            len(self.label_names),
        ):
            object.__setattr__(self, "label_names", labels.numbered(count or 0))

    def _require_pixel_scale(self) -> None:
        mean, std = self.pixel_mean, self.pixel_std
        for name, values, are_fractions in (
            ("pixel_mean", mean, 0 < max(mean) <= 1),
            ("pixel_std", std, max(std) < 1),
        ):
            if are_fractions or not all(0 <= each <= 255 for each in values):
                scaled = ",".join(f"{255 * each:g}" for each in values)
                raise InputError(
                    f"{name} is on the scale of pixels from 0 to 255; got "
                    + ",".join(f"{each:g}" for each in values)
                    + (f". For a scale from 0 to 1, that is {scaled}" if are_fractions else "")
                )

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Initial weights bring their architecture, and MLPerf's batch its hyperparameters."""
        trains_mlperf = self.recipe == "mlperf" and not self.eval_only
        tuned = mlperf_rules.at_reference_point(self) if trains_mlperf else {}
        found = {**tuned, **origins.implied(self, in_model_dir=in_model_dir)}
        if not self.fit_head and implied_in_main(self).get("fit_head"):
            _log.warning(
                "a main would first fit the head to the data, and here it starts from zero. Use "
                "recipe.run for that, or give a learn_rate"
            )
        return found

    @property
    def steps_per_epoch(self) -> int:
        """With `across_epochs`, the batch that is filled up counts too."""
        if self.across_epochs and self.num_train_examples:
            return -(-self.num_train_examples // self.batch_size)
        return super().steps_per_epoch

    def build_architecture(self, **options: Any) -> Architecture:
        return imagenet_architecture(self.resnet_size, torch_layout=self.torch_layout, **options)

    @property
    def default_base_rate(self) -> float:
        """tensorflow/models fine-tunes at 0.1, which leaves a head half-trained in a short run."""
        return 0.8 if self.fine_tune else 0.128

    @property
    def warms_up_by_default(self) -> bool:
        return not self.fine_tune

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(
            self.image_size,
            self.crop_fraction,
            self.resize_method,
            self.pixel_mean,
            self.pixel_std,
            self.framing,
            self.crop_area,
            self.mirror,
        )

    @property
    def class_weights(self) -> list[float] | None:
        """Each class then counts alike in training, and the mean weight of an image is 1."""
        if self.class_balance != "weights" or not (counts := self.class_counts):
            return None
        share = sum(counts) / sum(map(bool, counts))
        return [share / (count or share) for count in counts]


_OF_A_LONGER_RUN = {
    *("train_epochs", "max_train_steps", "patience", "stop_threshold", "epochs_between_evals"),
    *("steps_per_eval", "mix_up", "warm_up", "warmup_epochs", "lr_schedule", "ema_decay"),
}


def implied_in_main(settings: ImagenetSettings) -> Mapping[str, Any]:
    """`fine_tune` fits the head, unless the user has tuned its training or the run began without.

    The fit does the work, so the run then takes one step, unless a setting asks for more. Such
    steps are gentle whatever the scale of the features, since AdamW does not see that.
    """
    if not settings.fine_tune or settings.eval_only:
        return {}
    has_optimizer = settings.given & {*OF_SGD, "optimizer"} or settings.recipe
    is_tuned = has_optimizer or settings.learn_rate or settings.compresses
    run = TrainedRun.resumed_by(settings)
    found = {"fit_head": run.settings["fit_head"] if run else not is_tuned}
    if not (settings.fit_head if "fit_head" in settings.given else found["fit_head"]):
        return {}
    found |= {"across_epochs": True, "crop_area": (0.5, 1.0)}
    found |= {} if settings.given & _OF_A_LONGER_RUN else {"train_steps": 1}
    found |= {} if has_optimizer else {"optimizer": "adamw", "learn_rate": 1e-4}
    return found | ({} if settings.multi_label else {"class_balance": "weights"})
