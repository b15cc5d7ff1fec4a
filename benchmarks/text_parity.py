"""Compares BERT's variants, its heads and its text signature with transformers.

    python -m benchmarks.text_parity --data_dir DATA [encoders sst2 ner losses strings]

DATA holds glue/ and xnli/. It needs the `compare` extra, and for `strings` the extra `text`.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from official.bert import run_classifier
from official.bert.classifier import tagging, task_features, tasks
from official.bert.pretrained import initial_model, sources, variants
from official.bert.run_classifier import classifier_model_fn
from official.bert.serving import text_signature
from official.utils import Estimator, Hook, StepReport, files
from official.utils.data import tables

# isort: split
import tensorflow as tf  # after `official`

TINY = "google/bert_uncased_L-2_H-128_A-2"
STEPS, BATCH_SIZE, RATE = 20, 8, 1e-4


def _features(batch: Any) -> dict[str, np.ndarray]:
    ids, mask = (np.asarray(batch[name], np.int32) for name in ("input_ids", "attention_mask"))
    segments = np.asarray(batch.get("token_type_ids", 0 * ids), np.int32)
    return {"input_ids": ids, "input_mask": mask, "segment_ids": segments}


def _export(networks: Any, params: Any, folder: str) -> str:
    for name, content in run_classifier.serving(params).extra_files(networks).items():
        files.write_atomically(f"{folder}/{name}", content)
    return folder


def encoders(data_dir: Path) -> None:
    """Token ids and outputs, and a classifier's export when transformers loads it back."""
    examples = tasks.MrpcProcessor().read(data_dir / "glue/MRPC", "dev")
    pairs = [each.text_a for each in examples], [each.text_b for each in examples]
    for name in variants.TESTED[1:]:
        given = {"init_checkpoint": name.partition("/")[2], "eval_only": False}  # a new head
        params = classifier_model_fn.resolve(given)
        own = initial_model.ConfigAndTokenizer.of(params).require_tokenizer()
        ids = task_features.tokenize(examples, own, 512)[0].ids.tolist()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batch = tokenizer(pairs[0][:8], pairs[1][:8], padding=True, return_tensors="pt")
        spec = classifier_model_fn(features := _features(batch), None, "infer", params)
        ours = spec.networks["bert"].encoder(features)["sequence_output"].numpy()
        theirs = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.detach()
        with tempfile.TemporaryDirectory() as folder:
            _export(spec.networks, params, folder)
            back = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
            shares = back(**batch).logits.softmax(-1).detach().numpy()
            tokenizers = tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
        same = [ids == np.concatenate(each(*pairs)["input_ids"]).tolist() for each in tokenizers]
        outputs = np.abs(ours - theirs.numpy())[features["input_mask"] > 0].max()
        exported = np.abs(shares - spec.predictions["probabilities"]).max()
        print(
            f"{name}: ids of {len(examples)} pairs equal those of its tokenizer and of the "
            f"export's: {same}; outputs differ by {outputs:.1e}, and the export's by {exported:.1e}"
        )


def sst2(data_dir: Path) -> None:
    name, folder = "distilbert-base-uncased-finetuned-sst-2-english", data_dir / "glue/SST-2"
    given = {"task_name": "sst2", "data_dir": folder, "init_checkpoint": name, "do_eval": True}
    with tempfile.TemporaryDirectory() as scratch:
        ours = run_classifier.recipe.run(given | {"output_dir": scratch})["metrics"]["accuracy"]
    examples = sorted(tasks.Sst2Processor().read(folder, "dev"), key=lambda each: len(each.text_a))
    classify = transformers.pipeline("text-classification", f"distilbert/{name}", batch_size=32)
    guesses = [row["label"] == "POSITIVE" for row in classify([each.text_a for each in examples])]
    theirs = np.mean(np.array(guesses) == [each.label == "1" for each in examples])
    print(f"SST-2, {len(examples)} sentences: ours {ours:.2%}, transformers {theirs:.2%}")


def ner(data_dir: Path) -> None:
    """`--do_predict` on a file in CoNLL's form, against the tag of each word's first token."""
    name, examples = (
        "dslim/bert-base-NER",
        tasks.MrpcProcessor().read(data_dir / "glue/MRPC", "dev"),
    )
    sentences = [each.text_a.split() for each in examples[:200]]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "test.conll").write_text("\n\n".join(map("\n".join, sentences)))
        given = {"task_name": "custom", "data_dir": scratch, "output_dir": f"{scratch}/run"}
        run_classifier.recipe.run(given | {"init_checkpoint": name, "do_predict": True})
        ours = [
            json.loads(row.cells[1]) for row in tables.read(f"{scratch}/run/predictions.tsv")[1:]
        ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, same = transformers.AutoModelForTokenClassification.from_pretrained(name), 0
    for words, tags in zip(sentences, ours, strict=True):
        batch = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**batch).logits[0].argmax(-1).tolist()
        firsts = (batch.word_ids().index(number) for number in range(len(words)))
        same += tags == [model.config.id2label[best[place]] for place in firsts]
    found = sum(len(tagging.entities(tags)) for tags in ours)
    print(f"{name}: {same} of {len(sentences)} sentences, with {found} entities, are tagged alike")


class _Losses(Hook):
    def __init__(self) -> None:
        self.values: list[float] = []

    def after_step(self, report: StepReport) -> None:
        self.values.append(report.values["loss"])


def losses(data_dir: Path) -> None:
    """On MRPC's sentences, with targets that follow from their token ids."""
    examples = tasks.MrpcProcessor().read(data_dir / "glue/MRPC", "train")[: STEPS * BATCH_SIZE]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    features = _features(tokenizer([each.text_a for each in examples], padding=True))
    ids, mask = features["input_ids"], features["input_mask"]
    config = initial_model.ConfigAndTokenizer.of(
        classifier_model_fn.resolve({"init_checkpoint": TINY})
    ).config
    config = dataclasses.replace(config, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    targets = {
        "regression": (mask.sum(1) / 20).astype(np.float32),
        "multi_label": (ids[:, 1:4] % 2).astype(np.float32),
        "tagging": np.where(mask, ids % 3, tagging.NO_TAG).astype(np.int64),
    }
    for problem_type, labels in targets.items():
        given = {"init_checkpoint": TINY, "bert_config": config, "problem_type": problem_type}
        given |= {"label_names": ("a", "b", "c"), "learning_rate": RATE, "num_warmup_steps": 0}
        estimator = Estimator(classifier_model_fn, params=given | {"train_steps": STEPS})
        estimator.initialize()
        kind = "Token" if problem_type == "tagging" else "Sequence"
        with tempfile.TemporaryDirectory() as folder:
            loader = getattr(transformers, f"AutoModelFor{kind}Classification")
            model = loader.from_pretrained(_export(estimator.networks, estimator.params, folder))
            theirs = _train_in_torch(model, features, labels)
        dataset = tf.data.Dataset.from_tensor_slices((features, labels)).batch(BATCH_SIZE)
        estimator.train(dataset.repeat, [ours := _Losses()], STEPS)
        print(
            f"{problem_type}: the loss goes from {theirs[0]:.4f} to {theirs[-1]:.4f} in {STEPS} "
            f"steps, and differs by at most {np.abs(np.subtract(theirs, ours.values)).max():.1e}"
        )


def _train_in_torch(model: Any, features: dict[str, np.ndarray], labels: np.ndarray) -> list[float]:
    """With BERT's optimizer, which is AdamW at a rate that undoes its bias correction."""
    groups = [[p for p in model.parameters() if (p.ndim > 1) == each] for each in (True, False)]
    optimizer, found = torch.optim.AdamW([{"params": each} for each in groups]), []
    labels = np.where(labels == tagging.NO_TAG, -100, labels).astype(labels.dtype)
    for step in range(STEPS):
        rows, root = (
            slice(step * BATCH_SIZE, (step + 1) * BATCH_SIZE),
            (1 - 0.999 ** (step + 1)) ** 0.5,
        )
        undone = (1 - 0.9 ** (step + 1)) / root
        for group, decay in zip(optimizer.param_groups, (0.01, 0), strict=True):
            group.update(lr=RATE * (1 - step / STEPS) * undone, eps=1e-6 / root)
            group.update(weight_decay=decay / undone)
        ids, mask = (torch.tensor(features[name][rows]) for name in ("input_ids", "input_mask"))
        loss = model(ids, mask, labels=torch.tensor(labels[rows])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def strings(data_dir: Path) -> None:
    """The ids that `predict_text` gives, against the tokenizer's."""
    xnli = tables.read(str(data_dir / "xnli/xnli.dev.tsv"))[1:]
    mrpc = tasks.MrpcProcessor().read(data_dir / "glue/MRPC", "dev")
    sets = {
        "MRPC": [text or "" for each in mrpc for text in (each.text_a, each.text_b)],
        "XNLI": [text for row in xnli for text in row.cells[6:8]],
    }
    for end in ("uncased", "cased", "multilingual-cased"):
        source = sources.locate(f"bert-base-{end}")
        tokenizer: Any = initial_model.choose_tokenizer(source, None, None)
        to_ids = text_signature.ids_function(tokenizer)
        for title, texts in sets.items():
            others = text_signature.differing(tokenizer, to_ids, texts)
            print(f"bert-base-{end}, {title} dev: {len(others)} of {len(texts)} texts differ")


def main() -> None:
    parts = {each.__name__: each for each in (encoders, sst2, ner, losses, strings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.data_dir)


if __name__ == "__main__":
    main()
