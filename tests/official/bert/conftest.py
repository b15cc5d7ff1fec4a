import pytest

from official.bert import tokenization
from tests import bert


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return bert.write_hugging_face(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="session")
def tokenizer(pretrained):
    return tokenization.from_vocab_file(pretrained / "vocab.txt")
