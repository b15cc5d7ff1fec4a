"""Settles a model's architecture, tokenizer and first weights, from its source and the flags."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenizers import Tokenizer

from official.bert import sources, synthetic, tokenization, weight_names
from official.bert.settings import BertSettings
from official.bert.sources import Source
from official.models.bert import BertConfig, BertEncoder
from official.utils import InputError, WarmStart, files, hub_files
from official.utils.training.trained_run import TrainedRun

_log = logging.getLogger(__name__)

S = TypeVar("S", bound=BertSettings)
_MAY_DIFFER = {
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "initializer_range",
    "approximate_gelu",
    "classifier_dropout",
}


def load_pretrained(name: files.PathLike) -> tuple[BertEncoder, Tokenizer]:
    """Returns the encoder and the tokenizer of anything that --init_checkpoint takes."""
    source = sources.locate(os.path.expanduser(name))
    config = _config_of(source, None)
    tokenizer = choose_tokenizer(source, None, None)
    if config is None or tokenizer is None:
        raise InputError(f"{source.folder} needs a {source.config_name} and a vocab.txt")
    encoder, weights = BertEncoder(config), source.weights()
    if not any(each.startswith(weight_names.POOLER) for each in weights):
        _log.warning("%s has no pooler, so pooled_output is untrained", name)
    start = WarmStart(os.fspath(name), read=lambda: weights, heads=weight_names.HEADS)
    start.load_into({weight_names.NETWORK: encoder})
    return encoder, tokenizer


@dataclass(frozen=True)
class Basis:
    """What a run builds on. It keeps a copy, and so resumes without its init_checkpoint."""

    config: BertConfig
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, settings: BertSettings, *, resuming: bool = False) -> "Basis":
        """With `resuming`, a run in settings.model_dir comes before init_checkpoint."""
        source, config = _source_of(settings, resuming), settings.bert_config
        if not (config and settings.is_resolved):
            config = _config_of(source, settings.bert_config_file) or config
        if config is None:
            raise InputError("give bert_config_file, or an init_checkpoint that has its config")
        tokenizer = choose_tokenizer(source, settings.vocab_file, settings.do_lower_case)
        if tokenizer is None and settings.use_synthetic_data:
            tokenizer = synthetic.tokenizer(config.vocab_size)
        if tokenizer and (size := len(tokenization.tokens_of(tokenizer))) > config.vocab_size:
            raise InputError(f"the vocabulary has {size} tokens; vocab_size is {config.vocab_size}")
        return cls(config, tokenizer)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("give vocab_file, or an init_checkpoint that has its vocabulary")
        return self.tokenizer

    def complete(self, settings: S) -> S:
        return settings.with_derived(bert_config=self.config)

    def to_files(self) -> dict[str, str]:
        of_tokenizer = tokenization.to_files(self.tokenizer) if self.tokenizer else {}
        texts = {sources.CONFIG_FILE: self.config.to_json_string()} | of_tokenizer
        return {f"{sources.RUN_ASSETS}/{name}": text for name, text in texts.items()}


def implied(settings: BertSettings, *, in_model_dir: bool) -> dict[str, Any]:
    """The architecture, from the run in model_dir, init_checkpoint or bert_config_file."""
    if settings.bert_config and "bert_config" in settings.given:
        return {}
    config = _config_of(_source_of(settings, in_model_dir), settings.bert_config_file)
    return {"bert_config": config} if config else {}


def _source_of(settings: BertSettings, resuming: bool) -> Source | None:
    is_resumed = resuming and TrainedRun.resumed_by(settings)
    name = settings.model_dir if is_resumed else settings.init_checkpoint
    return sources.locate(name) if name else None


def config_of(params: BertSettings) -> BertConfig:
    return params.bert_config or Basis.of(params).config


def builder_defaults(
    bert_config: BertConfig,
    init_checkpoint: files.PathLike | None,
    learning_rate: float,
    num_train_steps: int | None,
    num_warmup_steps: int | None,
) -> dict[str, Any]:
    """The arguments that every `model_fn_builder` has, as settings."""
    return {
        "bert_config": bert_config,
        "init_checkpoint": init_checkpoint,
        "learning_rate": learning_rate,
        "num_train_steps": num_train_steps or 1,
        "num_warmup_steps": num_warmup_steps or 0,
        "max_seq_length": min(bert_config.max_length, 512),
    }


def warm_start(params: BertSettings) -> WarmStart | None:
    """For evaluation alone, a head that the source lacks is an error: its score would be noise."""
    name = params.init_checkpoint
    if name is None:
        return None
    return WarmStart(
        name,
        reset_head=False if params.eval_only else None,
        read=lambda: _weights_for(sources.locate(name), params),
        heads=weight_names.HEADS,
    )


def choose_tokenizer(
    source: Source | None, vocab_file: str | None, do_lower_case: bool | None
) -> Tokenizer | None:
    """The source's, which the flags may repeat but not contradict, or else the flags'."""
    config = _config_of(source, None)
    if source and config and config.variant.endswith("roberta"):
        return _whole_tokenizer(source, vocab_file, do_lower_case)
    options: dict[str, Any] = {}
    tokens, origin = None, source.folder if source else ""
    if source and (path := source.find(tokenization.VOCAB_FILE)):
        tokens = tokenization.read_vocabulary(path)
    elif source and (path := source.find(tokenization.TOKENIZER_FILE)):
        tokens, options = tokenization.read_tokenizer_file(path)
    for name in (tokenization.SPECIAL_FILE, tokenization.OPTIONS_FILE):
        if source and source.find(name):
            options |= hub_files.read_json(source.folder, name)
    tokenization.require_plain(options, origin)
    if source and source.find(tokenization.ADDED_FILE):
        listed = hub_files.read_json(source.folder, tokenization.ADDED_FILE)
        if added := listed.keys() - set(tokens or ()):
            raise InputError(f"{origin}: added tokens, such as {min(added)!r}, are not supported")
    if vocab_file:
        given = tokenization.read_vocabulary(vocab_file)
        if tokens and _ids(tokens) != _ids(given):
            raise InputError(f"vocab_file {vocab_file} is not the vocabulary of {origin}")
        tokens, origin = given, origin if tokens else vocab_file
    if tokens is None:
        return None
    proof = "" if "do_lower_case" in options else ", going by the capitals in its vocabulary"
    lower = options.setdefault("do_lower_case", not tokenization.has_capitals(tokens))
    if do_lower_case not in (None, lower):
        casing = "uncased" if lower else "cased"
        raise InputError(f"do_lower_case is {do_lower_case}, but {origin} is {casing}{proof}")
    return tokenization.create(tokens, options)


def _whole_tokenizer(source: Source, vocab_file: str | None, lower: bool | None) -> Tokenizer:
    if vocab_file or lower:
        raise InputError(f"{source.folder} has its own tokenizer: no vocab_file or do_lower_case")
    if not (path := source.find(tokenization.TOKENIZER_FILE)):
        raise InputError(f"{source.folder} has no {tokenization.TOKENIZER_FILE}")
    return tokenization.load_file(path)


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens) if token}


def _config_of(source: Source | None, config_file: str | None) -> BertConfig | None:
    """A given file may change the source's dropout, but not its architecture."""
    paths = [source and source.find(source.config_name), config_file]
    own, given = (_read_config(path) if path else None for path in paths)
    if not (source and own and given):
        return given or own
    for name, value in given.to_dict().items():
        if name not in _MAY_DIFFER and value != getattr(own, name):
            raise InputError(
                f"{config_file}: {name} is {value}, but {source.folder} has {getattr(own, name)}"
            )
    return dataclasses.replace(given, approximate_gelu=own.approximate_gelu)


def _read_config(path: str) -> BertConfig:
    values = files.read_json(path)
    try:
        return BertConfig.from_dict(values)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _weights_for(source: Source, params: BertSettings) -> weight_names.Weights:
    """A head is put into our labels' order, or left out if it is for others or another task."""
    weights, labels = source.weights(), getattr(params, "label_names", ())
    prefixes = (weight_names.CLASSIFIER, weight_names.TAGGER)
    head = [name for name in weights if name.startswith(prefixes)]
    without_head = {name: weight for name, weight in weights.items() if name not in head}
    problem_type = getattr(params, "problem_type", source.problem_type)
    if head and problem_type != source.problem_type:
        _log.warning(
            "the head of %s is for %s, so it is not used for %s",
            *(source.folder, source.problem_type, problem_type),
        )
        return without_head
    theirs, ours = ([each.lower() for each in names] for names in (source.label_names, labels))
    if not (theirs and ours) or theirs == ours or problem_type == "regression":
        return weights
    if sorted(theirs) == sorted(ours):
        return weights | {name: weights[name][..., list(map(theirs.index, ours))] for name in head}
    if ours == [str(number) for number in range(len(theirs))]:  # as GLUE numbers its classes
        return weights
    _log.warning("the classifier of %s is for other labels: %.80s", source.folder, theirs)
    return without_head
