"""Opens a BERT or a relative in the Hugging Face format as it is, with its own head or none."""

from dataclasses import replace
from functools import partial
from typing import Any

from official.bert import run_classifier, run_squad, tokenization
from official.bert.pretrained import initial_model, sources, weight_names
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.serving import export, pooling, raw_text, tokenized
from official.models.bert import BertEncoder, Features
from official.utils import EstimatorSpec, ModeKeys, Networks, WarmStart
from official.utils.run.finished import FinishedModel


def open_model(name: str) -> FinishedModel:
    source = sources.locate(name)
    config, described = source.config(), source.json(source.config_name)
    assert config is not None
    most = source.json(tokenization.OPTIONS_FILE).get("model_max_length") or config.max_length
    length = int(min(most, config.max_length))
    given = {"init_checkpoint": name, "eval_only": True, "max_seq_length": length}
    head = str((described.get("architectures") or [""])[0]).partition("For")[2]
    if head == "QuestionAnswering":
        length = min(length, run_squad.SquadSettings.max_seq_length)
        given |= {"max_seq_length": length, "doc_stride": length // 3}
        return _of_recipe(run_squad.recipe, given | {"max_query_length": length // 6})
    given |= {"task_name": "custom", "truncate": True}
    if head not in ("SequenceClassification", "TokenClassification"):
        return _encoder(source, given)
    by_id = described.get("id2label") or {
        str(number): f"LABEL_{number}" for number in range(described.get("num_labels", 2))
    }
    labels = [str(by_id[key]) for key in sorted(by_id, key=int)]
    given |= {"problem_type": source.problem_type, "label_names": labels}
    return _of_recipe(run_classifier.recipe, given)


def _of_recipe(recipe: Any, given: dict[str, Any]) -> FinishedModel:
    model_fn, params = recipe.model_fn, recipe.model_fn.resolve(given)
    return FinishedModel(model_fn, params, model_fn.initial_weights(params), recipe.text_reader)


def _encoder(source: sources.Source, given: dict[str, Any]) -> FinishedModel:
    """Its one prediction is `features`, the embedding. It has a pooler only if that was trained."""
    if source.find(pooling.MODULES):  # sentence-transformers has a length of its own
        length = source.json(pooling.OPTIONS).get("max_seq_length") or given["max_seq_length"]
        given = given | {"max_seq_length": length}
    pool, weights = pooling.of(source), source.weights()
    has_pooler = any(name.startswith(weight_names.POOLER) for name in weights)

    def networks(params: Any) -> Networks:
        config = initial_model.config_of(params)
        return {weight_names.NETWORK: BertEncoder(config, skip_padding=True, pooler=has_pooler)}

    def embed(
        features: Features, labels: None, mode: ModeKeys, params: Any, networks: Networks
    ) -> EstimatorSpec:
        encoder, length = networks[weight_names.NETWORK], params.max_seq_length
        return EstimatorSpec(mode, {"features": pool(encoder, features, length)})

    def serving(params: Any) -> Any:
        bert = ConfigAndTokenizer.of(params)
        plain = export.serving(bert, export.ENCODER, max_length=params.max_seq_length)
        return replace(plain, tokenized=partial(tokenized.encoder, bert, params))

    model_fn = run_classifier.model_fn.with_networks(networks).with_data(serving_fn=serving)
    start = WarmStart(source.folder, False, lambda: weights, heads=weight_names.HEADS)
    reader = partial(raw_text.Reader, pool=pool)
    return FinishedModel(model_fn.wrap(embed), model_fn.resolve(given), start, reader)
