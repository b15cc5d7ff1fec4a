"""A loaded model of images or of other files: rebuilt from its weights, or as a SavedModel."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.utils import files
from official.utils.commands import run_exports
from official.utils.data import tables
from official.utils.data.datasets import folders, image_lists
from official.utils.data.images import decoding, image_ops, pictures
from official.utils.data.packed import chunks
from official.utils.errors import InputError
from official.utils.export import saved_model
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import (
    FEATURE_SIGNATURE,
    FILE_FEATURE_SIGNATURE,
    FILE_SIGNATURE,
)
from official.utils.loaded import rows
from official.utils.loaded.model import Item, LoadedModel
from official.utils.loaded.rows import Row
from official.utils.run.finished import FinishedModel
from official.utils.training.step import single_images

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**28
_FILES_AT_ONCE = 16
_FILE, _PIXELS = tf.TensorSpec([], tf.string), tf.TensorSpec([None, None, 3], tf.uint8)
_UNREADABLE = "damaged, or in no format that this model reads"


class FileModel(LoadedModel):
    """Reads the inputs of both kinds. A picture reaches the model as a viewer shows it."""

    _takes_pictures: bool
    _bit_depth: int

    def items(
        self, inputs: Any, columns: Sequence[str] = (), image_dir: str | None = None
    ) -> list[Item]:
        found: list[Item] = []
        for place, given in enumerate(_listed(inputs)):
            path = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
            if self._takes_pictures and path.lower().endswith(tables.EXTENSIONS):
                named = image_lists.images_named_in(path, ",".join(columns) or None, image_dir)
            elif columns or image_dir:
                raise InputError(f"columns and image_dir are for a table, and {path} is none")
            elif isinstance(given, str | os.PathLike):
                paths = folders.images_in(path) if files.is_dir(path) else [path]
                named = [(each, []) for each in paths]
            else:
                found.append(Item(self._in_memory(given), {"input": place}))
                continue
            if not named:
                raise InputError(f"{path} holds no images")
            for each, cells in named:
                shown = files.readable(files.without_credentials(each))
                found.append(Item(each, {"input": shown}, cells))
        return found

    def _in_memory(self, given: Any) -> bytes | np.ndarray:
        if isinstance(given, bytes | bytearray | memoryview):
            return bytes(given)
        if isinstance(given, io.BufferedIOBase):
            return given.getvalue() if isinstance(given, io.BytesIO) else given.read()
        if not self._takes_pictures:
            raise InputError("this model takes a file's path or its bytes")
        return pictures.in_memory(given, self._bit_depth)

    def _outputs(self, items: Iterable[Item], embeddings: bool) -> Iterator[tuple[Item, Row]]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for batch in chunks(items, _FILES_AT_ONCE):
                examples = list((pool.map if batch[1:] else map)(self._example_or_error, batch))
                yield from zip(batch, self._of_examples(batch, examples, embeddings), strict=True)

    def _of_examples(self, items: list[Item], examples: list[Any], embeddings: bool) -> list[Row]:
        good = [each for each in examples if not isinstance(each, InputError)]
        try:
            columns = self._run(_stacked(good), embeddings) if good else {}
        except tf.errors.InvalidArgumentError:  # from a SavedModel, which decodes the files itself
            if len(items) == 1:
                return [_failed(self._fault_of(items[0]))]
            both = zip(items, examples, strict=True)
            return [self._of_examples([item], [each], embeddings)[0] for item, each in both]
        arrays = {name: columns[name].numpy() for name in sorted(columns)}
        found = ({name: each[n] for name, each in arrays.items()} for n in range(len(good)))
        return [_failed(x) if isinstance(x, InputError) else next(found) for x in examples]

    def _embeddings(self, items: Iterable[Item]) -> Iterator[np.ndarray]:
        for _, outputs in self._outputs(items, True):
            if FEATURE_SIGNATURE not in outputs:
                raise InputError(outputs.get("error", "this network has no last Dense layer"))
            yield outputs[FEATURE_SIGNATURE]

    def _example_or_error(self, item: Item) -> Any:
        try:
            return self._example(self._read(item))
        except InputError as error:
            return error
        except tf.errors.InvalidArgumentError:
            return self._fault_of(item)

    def _read(self, item: Item) -> tf.Tensor:
        """A picture's upright pixels, unless the model can be left to decode its file."""
        if not isinstance(content := _content_of(item), bytes) or self._decodes_itself(content):
            return tf.constant(content)
        pixels, bits_used = self._decoded(tf.constant(content))
        if fault := pictures.depth_fault(int(bits_used), self._bit_depth):
            _log.warning("%s has %s", _name_of(item), fault)
        return pixels

    def _is_picture(self, content: Any) -> bool:
        is_file = self._takes_pictures and isinstance(content, bytes)
        return is_file and pictures.format_of(content) is not None

    def _fault_of(self, item: Item) -> InputError:
        content: Any = _content_of(item)
        fault = pictures.fault_of(content) if self._is_picture(content) else _UNREADABLE
        return InputError(f"{_name_of(item)}: {fault}")

    def _decodes_itself(self, content: bytes) -> bool:
        return not self._is_picture(content) or decoding.is_plain(tf.constant(content))

    def _decoded(self, content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels, orientation, bits_used = decoding.as_stored(content, None, self._bit_depth)
        return image_ops.upright(pixels, orientation), bits_used

    def _example(self, given: tf.Tensor) -> Any:
        """One example of a batch for `_run`, from pixels or from a file's content."""
        return given if given.dtype == tf.string else decoding.as_png(given)

    def _run(self, batch: Any, embeddings: bool) -> Mapping[str, tf.Tensor]:
        raise NotImplementedError


class ImageModel(FileModel):
    """Prepares each image as the recipe's `Serving` says, and runs the rebuilt network."""

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        self._serving, self.labels = model.serving, list(model.serving.label_names)
        self._takes_pictures = run_exports.is_of_pictures(model.serving.inputs)
        self._bit_depth = model.serving.description.get("bit_depth", pictures.FULL_DEPTH)

    def _batch(self, items: Sequence[Item]) -> Any:
        examples = list(map(self._example_or_error, items))
        if error := next((each for each in examples if isinstance(each, InputError)), None):
            raise error
        return tf.nest.map_structure(np.array, _stacked(examples))

    def _decodes_itself(self, content: bytes) -> bool:
        return not self._serving.from_pixels and super()._decodes_itself(content)

    def _decoded(self, content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._model.traced(super()._decoded, _FILE)(content)

    def _example(self, given: tf.Tensor) -> Any:
        spec = _FILE if given.dtype == tf.string else _PIXELS
        return self._model.traced(self._features, spec)(given)

    def _features(self, given: tf.Tensor) -> Any:
        serving: Any = self._serving
        if given.dtype == tf.uint8 and serving.from_pixels:
            raw = serving.from_pixels(given)
        else:
            raw = serving.decode(super()._example(given))
        return tf.nest.map_structure(lambda each: each[0], serving.preprocess(raw[None]))

    def _run(self, batch: Any, embeddings: bool) -> Mapping[str, tf.Tensor]:
        spec = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), batch)
        return self._model.traced(self._forward, spec)(batch)

    def _forward(self, features: Any) -> dict[str, tf.Tensor]:
        model = self._model
        parts = model.model_fn, model.params, model.networks, self._serving
        return saved_model.with_embedding(*saved_model.outputs(*parts, model.step, features))


class ExportedModel(FileModel):
    """Gives files to a SavedModel. It needs neither the recipe nor any other code."""

    def __init__(self, source: str, reason: str) -> None:
        """`reason` says why the network was not rebuilt."""
        self._export, self._refusal = run_exports.load(source), f"{source} has no network: {reason}"
        if FILE_SIGNATURE not in self._export.signatures:
            raise InputError(
                f"{source} does not take files: its recipe's Serving has no `decode`. For a text "
                "model, give the run folder and not a copy of its export"
            )
        self._takes_pictures = bool(run_exports.picture_spec(self._export))
        self._bit_depth = int(getattr(self._export, "bit_depth", pictures.FULL_DEPTH))
        self.labels = rows.plain(np.asarray(getattr(self._export, "label_names", ())))

    @property
    def network(self) -> keras.Model:
        raise InputError(self._refusal)

    def _batch(self, items: Sequence[Item]) -> Any:
        raise InputError(self._refusal)

    def _run(self, batch: tf.Tensor, embeddings: bool) -> Mapping[str, tf.Tensor]:
        name = FILE_FEATURE_SIGNATURE if embeddings else FILE_SIGNATURE
        if name not in self._export.signatures:
            raise InputError("this export gives no embeddings; rerun its main with --eval_only")
        is_doubled = len(batch) == 1 and single_images.are_slow()
        return self._export.signatures[name](**{INPUT_NAME: tf.tile(batch, [1 + is_doubled])})


def _listed(inputs: Any) -> Iterable[Any]:
    """An array of pixels is one image, or with four axes a batch of them."""
    if isinstance(inputs, str | bytes | bytearray | memoryview | os.PathLike | Image.Image):
        return [inputs]
    is_one = len(getattr(inputs, "shape", ())) in (2, 3) or isinstance(inputs, io.BufferedIOBase)
    return [inputs] if is_one or not isinstance(inputs, Iterable) else inputs


def _content_of(item: Item) -> bytes | np.ndarray:
    is_path = isinstance(item.value, str)
    return files.read_bytes(item.value, limit=MAX_FILE_BYTES) if is_path else item.value


def _name_of(item: Item) -> str:
    return item.value if isinstance(item.value, str) else f"input {item.named['input']}"


def _stacked(examples: Sequence[Any]) -> Any:
    return tf.nest.map_structure(lambda *each: tf.stack(each), *examples)


def _failed(error: InputError) -> Row:
    _log.error("%s", error)
    return {"error": files.readable(str(error))}
