"""Compares our BERT with transformers': token ids, outputs, and exports of finished runs.

    python -m benchmarks.bert_parity --glue_dir GLUE --xnli_dir XNLI [EXPORT_FOLDER ...]

It needs the `compare` extra. It exits with 1 if an id differs, or if an output differs by 1e-4 and
by more than transformers' own two implementations do on that row.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from official.bert import load_pretrained
from official.bert.classifier import task_features, tasks
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained import initial_model, sources
from official.utils.data import tables

BASE = "google-bert/bert-base-uncased"
TOKENIZERS = (BASE, "google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased")
TOLERANCE = 1e-4


def differing_rows(name: str, examples: Sequence[InputExample]) -> int:
    """As the recipe prepares them, with nothing truncated."""
    tokenizer = initial_model.choose_tokenizer(sources.locate(name), None, None)
    assert tokenizer
    rows, _ = task_features.convert(examples, tokenizer, 10_000)
    theirs = _encode(name, examples)
    return sum(
        ids.tolist() != their_ids or first != their_segments.count(0)
        for ids, first, their_ids, their_segments in zip(
            np.split(rows.ids, np.cumsum(rows.lengths)[:-1]),
            rows.first_lengths,
            theirs["input_ids"],
            theirs["token_type_ids"],
            strict=True,
        )
    )


def encoder_faults(examples: Sequence[InputExample]) -> int:
    """On some inputs float32 cannot hold the tolerance, as transformers' two attentions show."""
    batch = _encode(BASE, examples, padding=True, return_tensors="pt")
    ours, model = (
        load_pretrained(BASE)[0](_features(batch)),
        transformers.AutoModel.from_pretrained(BASE),
    )
    theirs = model(**batch)
    model.set_attn_implementation("eager")
    eager, exact = model(**batch), model.double()(**batch)
    faults = 0
    for index, name in enumerate(("sequence_output", "pooled_output")):
        rows = np.array(list(map(_largest, ours[name], theirs[index])))
        rounding = np.array(list(map(_largest, eager[index], theirs[index])))
        faults += int(np.sum(~(rows < np.maximum(TOLERANCE, rounding))))
        our_error, their_error = (_largest(x, exact[index]) for x in (ours[name], theirs[index]))
        print(
            f"{name}: {np.sum(rows < TOLERANCE)} of {len(rows)} rows within {TOLERANCE:.0e}, "
            f"largest {rows.max():.1e}; between transformers' two attentions {rounding.max():.1e}; "
            f"from float64, ours {our_error:.1e} and theirs {their_error:.1e}"
        )
    return faults


def export_difference(path: str, examples: Sequence[InputExample]) -> tuple[str, float]:
    """Between the SavedModel in an export's folder and what transformers loads from it."""
    import tensorflow as tf  # after `official`

    (architecture,) = transformers.AutoConfig.from_pretrained(path).architectures
    batch = _encode(path, examples, padding=True, return_tensors="pt")
    theirs = getattr(transformers, architecture).from_pretrained(path)(**batch)
    model, features = tf.saved_model.load(path), _features(batch)
    if architecture == "BertForPreTraining":
        features["masked_lm_positions"] = np.ones((len(examples), 1), np.int32)
    ours = model.signatures["predict"](**features)
    if architecture == "BertForPreTraining":
        assert not _largest(ours["masked_lm_ids"][:, 0], theirs.prediction_logits[:, 1].argmax(-1))
        pair = ours["next_sentence_probabilities"], theirs.seq_relationship_logits.softmax(-1)
    elif architecture == "BertForQuestionAnswering":
        real = features["input_mask"] > 0
        pair = ours["end_logits"].numpy()[:, : real.shape[1]][real], theirs.end_logits[real]
    else:
        pair = ours["probabilities"], theirs.logits.softmax(-1)
    return f"{architecture} in {path}", _largest(*pair)


def _encode(name: str, examples: Sequence[InputExample], **options: Any) -> Any:
    texts = [each.text_a for each in examples], [each.text_b for each in examples]
    return transformers.AutoTokenizer.from_pretrained(name)(*texts, **options)


def _features(batch: Any) -> dict[str, np.ndarray]:
    names = {
        "input_ids": "input_ids",
        "input_mask": "attention_mask",
        "segment_ids": "token_type_ids",
    }
    return {ours: batch[theirs].numpy().astype(np.int32) for ours, theirs in names.items()}


def _largest(ours: Any, theirs: torch.Tensor) -> float:
    return float(np.abs(np.asarray(ours) - theirs.numpy()).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glue_dir", required=True)
    parser.add_argument("--xnli_dir", type=Path, required=True)
    parser.add_argument("exports", nargs="*")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    mrpc = [
        e for s in ("train", "dev", "test") for e in tasks.MrpcProcessor().read(options.glue_dir, s)
    ]
    languages = {row.cells[0] for row in tables.read(str(options.xnli_dir / "xnli.dev.tsv"))[1:]}
    xnli = [
        e
        for code in sorted(languages)
        for e in tasks.XnliProcessor(code).read(options.xnli_dir, "dev")
    ]
    faults = 0
    for name in TOKENIZERS:
        for title, examples in (("MRPC", mrpc), ("XNLI dev", xnli)):
            faults += (count := differing_rows(name, examples))
            print(f"{name}, {title}: {count} of {len(examples)} rows have other ids")
    faults += encoder_faults(mrpc[:16])
    for title, difference in (export_difference(path, mrpc[:16]) for path in options.exports):
        faults += not difference < TOLERANCE
        print(f"{title}: largest difference {difference:.1e}")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
