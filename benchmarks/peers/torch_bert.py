"""Fine-tunes BERT on MRPC with transformers, padding each batch to its longest pair."""

import random

import torch
import transformers

from benchmarks.peers import common


def main() -> None:
    parser = common.parser()
    parser.add_argument("--init_checkpoint", required=True)
    options = parser.parse_args()
    lines = (options.data_dir / "train.tsv").read_text().splitlines()[1:]
    labels, _, _, firsts, seconds = zip(*(line.split("\t") for line in lines), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.init_checkpoint)
    encoded = tokenizer(list(firsts), list(seconds), truncation=True, max_length=128)
    rows = [
        {name: values[number] for name, values in encoded.items()} | {"labels": int(label)}
        for number, label in enumerate(labels)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.init_checkpoint)
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)

    random.seed(0)

    def step() -> None:
        batch = tokenizer.pad(random.sample(rows, options.batch_size), return_tensors="pt")
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    common.time_steps(options, step, warm_up=1)  # as ours leaves out its first step


if __name__ == "__main__":
    main()
