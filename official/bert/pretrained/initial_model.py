"""Chooses a model's architecture, tokenizer and first weights, from its source and the flags."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from tokenizers import Tokenizer

from official.bert import synthetic, tokenization
from official.bert.pretrained import sources, weight_names
from official.bert.pretrained.sources import Source
from official.bert.pretrained.vocabulary import choose_tokenizer
from official.bert.settings import BertSettings
from official.models.bert import BertConfig, BertEncoder
from official.utils import InputError, WarmStart, files
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

_LARGEST_STANDARD_WEIGHT = 10


def load_pretrained(name: files.PathLike) -> tuple[BertEncoder, Tokenizer]:
    """Returns the encoder and the tokenizer of anything that --init_checkpoint takes."""
    source = sources.locate(os.path.expanduser(name))
    config, tokenizer = source.config(), choose_tokenizer(source, None, None)
    if config is None or tokenizer is None:
        raise InputError(f"{source.folder} needs a {source.config_name} and a vocab.txt")
    encoder, weights = BertEncoder(config), source.weights()
    if not any(each.startswith(weight_names.POOLER) for each in weights):
        _log.warning("%s has no pooler, so pooled_output is untrained", name)
    start = WarmStart(os.fspath(name), read=lambda: weights, heads=weight_names.HEADS)
    start.load_into({weight_names.NETWORK: encoder})
    return encoder, tokenizer


@dataclass(frozen=True)
class ConfigAndTokenizer:
    """A run keeps a copy of both in assets/, and from then on needs no file outside its folder."""

    config: BertConfig
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, settings: BertSettings, *, resuming: bool = False) -> Self:
        """Those of the run in model_dir, or else of init_checkpoint and the files that are given.

        A model_dir that is only the default counts with `resuming` alone, which a main gives.
        """
        in_model_dir = resuming or "model_dir" in settings.given | settings.origin.fixed
        source, config_file, vocab_file = settings.source_and_files(in_model_dir)
        config = settings.bert_config
        if not (config and settings.is_resolved):
            config = sources.choose_config(source, config_file) or config
        if config is None:
            raise InputError("give bert_config_file, or an init_checkpoint that has its config")
        tokenizer = choose_tokenizer(source, vocab_file, settings.do_lower_case)
        if tokenizer is None and settings.use_synthetic_data:
            tokenizer = synthetic.tokenizer(config.vocab_size)
        if tokenizer and (size := len(tokenization.tokens_of(tokenizer))) > config.vocab_size:
            raise InputError(f"the vocabulary has {size} tokens; vocab_size is {config.vocab_size}")
        return cls(config, tokenizer)

    @classmethod
    def of_run(cls, run: TrainedRun) -> Self:
        """Those in a trained run's assets/, whatever files its settings name."""
        source = sources.of_run(run)
        if (config := source.config()) is None:
            raise InputError(f"{source.folder} has no {source.config_name}")
        return cls(config, choose_tokenizer(source, None, None))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("give vocab_file, or an init_checkpoint that has its vocabulary")
        return self.tokenizer

    def to_files(self) -> dict[str, str]:
        """The text of each file in a run's assets/, by its path in the run folder."""
        of_tokenizer = tokenization.to_files(self.tokenizer) if self.tokenizer else {}
        texts = {sources.CONFIG_FILE: self.config.to_json_string()} | of_tokenizer
        return {f"{sources.RUN_ASSETS}/{name}": text for name, text in texts.items()}


def config_of(params: BertSettings) -> BertConfig:
    return params.bert_config or ConfigAndTokenizer.of(params).config


def require_pretrainable(params: BertSettings) -> None:
    """Refuses a model that BERT's own objective and records cannot go on pretraining."""
    if (variant := config_of(params).variant) != "bert":
        raise InputError(f"pretraining has BERT's objective and records, and not {variant}'s")
    source = params.source_and_files(in_model_dir=True)[0]
    if source and source.json(source.config_name).get("tie_word_embeddings") is False:
        raise InputError(f"{source.folder}: tie_word_embeddings is false, and must be true")


def warm_start(params: BertSettings) -> WarmStart | None:
    """Loads init_checkpoint. With eval_only, a head that it lacks is an error, and is not reset."""
    if (name := params.init_checkpoint) is None:
        return None

    def read() -> weight_names.Weights:
        source, head = sources.locate(name), params.classifier_head
        if not head:
            return source.weights()
        return _standardised(_weights_for_classifier(source, *head), *params.label_scale)

    reset_head = False if params.eval_only else None
    return WarmStart(name, reset_head, read, heads=weight_names.HEADS)


def _standardised(
    weights: weight_names.Weights, mean: float, deviation: float
) -> weight_names.Weights:
    """Makes a regression's head give standardised labels, or leaves out one for other units."""
    if (mean, deviation) == weight_names.UNSCALED:
        return weights
    weights = weight_names.in_label_units(weights, -mean / deviation, 1 / deviation)
    head = [name for name in weights if name.startswith(weight_names.CLASSIFIER)]
    if all(np.abs(weights[name]).max() < _LARGEST_STANDARD_WEIGHT for name in head):
        return weights
    _log.warning("the pretrained head predicts numbers far from these labels, so it is not used")
    return {name: weight for name, weight in weights.items() if name not in head}


def _weights_for_classifier(
    source: Source, problem_type: str, labels: Sequence[str]
) -> weight_names.Weights:
    """Puts the source's head in the order of `labels`, or leaves out one for another task."""
    weights, prefixes = source.weights(), (weight_names.CLASSIFIER, weight_names.TAGGER)
    head = [name for name in weights if name.startswith(prefixes)]
    without_head = {name: weight for name, weight in weights.items() if name not in head}
    if head and problem_type != source.problem_type:
        _log.warning(
            "the head of %s is for %s, so it is not used for %s",
            *(source.folder, source.problem_type, problem_type),
        )
        return without_head
    theirs, ours = ([each.lower() for each in names] for names in (source.label_names, labels))
    if not (theirs and ours) or theirs == ours:
        return weights
    if sorted(theirs) == sorted(ours):
        return weights | {name: weights[name][..., list(map(theirs.index, ours))] for name in head}
    if ours == [str(number) for number in range(len(theirs))]:  # as GLUE numbers its classes
        return weights
    _log.warning("the classifier of %s is for other labels: %.80s", source.folder, theirs)
    return without_head
