"""Takes two steps of each family with the installed package, in a temporary folder.

Each main runs as a user's command does. The data is written here, so nothing is downloaded.
"""

import json
import os
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

STEPS = 2
BERT = (
    "--bert_config_file bert_config.json --vocab_file vocab.txt --do_lower_case"
    " --max_seq_length 32 --length_buckets 1 --do_train --do_eval"
)
MAINS = {  # the slowest come first
    "resnet.imagenet_main": (
        "--data_dir images --image_size 32 --network vit --network_options num_hidden_layers=1"
    ),
    "resnet.cifar10_main": "--use_synthetic_data --resnet_size 8 --num_gpus 2",
    "qanet.qanet_main": (
        "--data_path squad --recipe small --mode train_and_eval --word_dim 8 --char_dim 4"
        " --highway_layers 1 --hidden_size 8 --num_heads 2 --embedding_convs 0 --model_blocks 1"
        " --model_convs 1 --model_passes 2 --max_length 16 --length_buckets 1 --warmup_steps 0"
    ),
    "bert.run_classifier": f"{BERT} --task_name custom --data_dir texts",
    "bert.run_squad": f"{BERT} --data_dir squad --max_query_length 8 --doc_stride 8",
    "gan.dcgan_main": (
        "--use_synthetic_data --width 4 --eval_samples 13 --feature_model zoo:fast-cifar10"
    ),
    "mnist.mnist_main": "--use_synthetic_data",
}


def write_data(root: Path) -> None:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "is", "good", "bad"]
    words += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    config = {
        "vocab_size": len(words),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 64,
    }
    table, paragraphs = "text\tlabel\n", []
    for number, label in enumerate(["good", "bad"] * 4):
        text = f"The film is {label}"
        table += f"{text}\t{label}\n"
        answers = [{"text": label, "answer_start": text.index(label)}]
        question = {"id": str(number), "question": "How is it", "answers": answers}
        paragraphs.append({"context": text, "qas": [question]})
        for split in ("train", "val"):
            folder = root / "images" / split / label
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (48, 48), (30 * number, 90, 90)).save(folder / f"{number}.jpg")
    squad = json.dumps({"data": [{"paragraphs": paragraphs}]})
    for name, content in {
        "vocab.txt": "\n".join(words) + "\n",
        "bert_config.json": json.dumps(config),
        "texts/train.tsv": table,
        "texts/dev.tsv": table,
        "squad/train-v1.1.json": squad,
        "squad/dev-v1.1.json": squad,
    }.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)


def passes(root: Path, name: str) -> bool:
    flags = f"{MAINS[name]} --batch_size 4 --train_steps {STEPS} --model_dir {name}"
    started = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-m", f"official.{name}", *flags.split()],
        cwd=root,
        env=os.environ | {"XDG_CACHE_HOME": str(root / "cache"), "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    result = root / name / "result.json"
    step = json.loads(result.read_text()).get("global_step") if result.exists() else None
    if process.returncode == 0 and step == STEPS:
        print(f"ok      {name} ({time.monotonic() - started:.0f} s)", flush=True)
        return True
    print(f"FAILED  {name}: exit {process.returncode}, step {step}\n{process.stdout}", flush=True)
    return False


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        root = Path(folder)
        write_data(root)
        outcomes = list(pool.map(lambda name: passes(root, name), MAINS))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
