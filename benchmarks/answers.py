"""Times the answers of our loaded models, for benchmarks.inference. Its peer shares the inputs."""

import json
import statistics
import sys
import timeit
from collections.abc import Callable

import official

IMAGE_MODEL = "timm/resnet18.a1_in1k"
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The film is slow at first, but its last hour is as good as anything made this year."
SENTENCES = [SENTENCE, "", "  Café in KÖLN?  ", "東京は大きい。", SENTENCE * 30]


def median_ms(answer: Callable[[], object]) -> float:
    """Of 40 calls, after 5 to warm up."""
    return 1e3 * statistics.median(timeit.repeat(answer, number=1, repeat=45)[5:])


def main(photo: str) -> None:
    images, texts = official.load(IMAGE_MODEL), official.load(TEXT_MODEL)
    found = {
        "image": median_ms(lambda: images.predict(photo)),
        "text": median_ms(lambda: texts.predict(SENTENCE)),
        "embeddings": official.load(EMBEDDER).embed(SENTENCES).tolist(),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
