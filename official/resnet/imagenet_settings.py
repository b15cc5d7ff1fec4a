"""The settings of the ImageNet recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from official.models.resnet import Architecture, imagenet_architecture
from official.resnet import mlperf_rules
from official.resnet.compression import origins
from official.resnet.compression.settings import CompressionSettings
from official.resnet.imagenet_preprocessing import CHANNEL_MEANS, Preprocessing
from official.resnet.settings import DecayPoints
from official.utils import InputError, Scope, setting
from official.utils.data import labels, sources
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Listed, Path
from official.utils.run.run_folder import RunFolder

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
    moot: ClassVar[Mapping[str, str]] = {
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
        trains_mlperf = self.recipe == "mlperf" and not (self.eval_only or self.is_copy)
        tuned = mlperf_rules.at_reference_point(self) if trains_mlperf else {}
        if tuned and in_model_dir:
            tuned = RunFolder(self.model_dir).as_started(self, tuned)
        return {**tuned, **origins.implied(self, in_model_dir=in_model_dir)}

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
            self.image_size, self.crop_fraction, self.resize_method, self.pixel_mean, self.pixel_std
        )
