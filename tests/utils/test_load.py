"""`official.load`: every kind of source and of input, and the network behind it."""

import csv
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from PIL import Image
from scipy.special import softmax

import official
from official.utils import InputError
from official.utils.commands import catalog, predict
from official.utils.loaded import texts
from official.utils.training.step import single_images
from tests import bert
from tests.helpers import ROOT, finish, python
from tests.images import file_of, sideways

PIXELS = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
TEXTS = ["the film is good", "bad", "where is the cafe ? " * 4]
LABELS = {"0": "no", "1": "yes"}


def write_vit(folder, architecture):
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 5, 8)}
    layers = {"embeddings.patch_embeddings.projection": (8, 3, 16, 16), "layernorm": (8,)}
    dense = [f"attention.attention.{each}" for each in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    layers |= {f"encoder.layer.0.{name}": (8, 8) for name in dense}
    layers |= {f"encoder.layer.0.layernorm_{name}": (8,) for name in ("before", "after")}
    layers |= {} if architecture == "ViTModel" else {"classifier": (2, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.3, shapes[name]).astype(np.float32) for name in shapes}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "vit", "architectures": [architecture], "id2label": LABELS}
    config |= {"patch_size": 16, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def with_head(folder, architecture, name="classifier", labels=LABELS):
    random = np.random.default_rng(2)
    weights = {k: v for k, v in bert.tensors().items() if k.startswith("bert.")}
    weights[f"{name}.weight"] = random.normal(size=(2, bert.SIZE)).astype(np.float32)
    weights[f"{name}.bias"] = np.zeros(2, np.float32)
    bert.write_hugging_face(folder, 1, weights, architectures=[architecture], id2label=labels)
    return official.load(folder), bert.Reference(weights)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return official.load(write_vit(tmp_path_factory.mktemp("vit"), "ViTForImageClassification"))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return *with_head(folder, "BertForSequenceClassification"), folder


def test_importing_official_does_not_load_tensorflow():
    finish(python("-c", "import official, sys; assert 'tensorflow' not in sys.modules"))


def test_an_image_gives_the_same_in_every_form(vit, tmp_path):
    turned = sideways(PIXELS, 6, "PNG")
    (tmp_path / "a.png").write_bytes(turned)
    forms = [PIXELS, tf.constant(PIXELS), Image.fromarray(PIXELS), Image.open(io.BytesIO(turned))]
    forms += [turned, io.BytesIO(turned), tmp_path / "a.png", str(tmp_path / "a.png")]
    logits = vit.network(vit.preprocess(PIXELS))[0]
    expected = vit.labels[np.argmax(logits)], pytest.approx(softmax(logits).max(), abs=1e-5)
    rows = vit.predict(forms)
    assert [row["input"] for row in rows] == [*range(6), *[str(tmp_path / "a.png")] * 2]
    rows += [row for each in (*forms, np.stack([PIXELS] * 2)) for row in vit.predict(each)]
    assert [(row["label"], row["probability"]) for row in rows] == [expected] * 18
    grey = PIXELS[..., 0]
    greys = [grey, grey[..., None], Image.fromarray(grey.astype(np.uint16) * 257)]
    np.testing.assert_allclose(vit.embed(greys), vit.embed([file_of(grey, "PNG")] * 3), atol=1e-5)


@pytest.mark.parametrize("image", [PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS[:0], None])
def test_what_is_no_image_is_refused(vit, image):
    with pytest.raises(InputError, match="image"):
        vit.predict(image)


def test_a_damaged_file_spoils_only_its_own_row(vit):
    cut = file_of(PIXELS, "JPEG")[:700]
    broken, good, unknown = vit.predict([cut, PIXELS, b"words"])
    assert "input 0: not a whole JPEG" in broken["error"] and "damaged" in unknown["error"]
    assert good == vit.predict(PIXELS)[0] | {"input": 1}
    for method in (vit.embed, vit.preprocess):
        with pytest.raises(InputError, match="input 1: not a whole JPEG"):
            method([PIXELS, cut])


def test_a_model_without_a_head_only_embeds(vit, tmp_path):
    bare = official.load(write_vit(tmp_path, "ViTModel"))
    (row,) = bare.predict(PIXELS, embeddings=True)
    assert not bare.labels and row.keys() == {"input", "embedding"}
    for found in (bare.embed(PIXELS), bare.network(bare.preprocess(PIXELS)), [row["embedding"]]):
        np.testing.assert_allclose(found, vit.embed(PIXELS), atol=1e-5)
    with pytest.raises(InputError, match="no head"):
        bare.predict(PIXELS)


def test_threads_share_a_model_from_its_first_call_and_it_follows_training():
    model = official.load(ROOT / "tests/stored/format_1_mnist")
    images = [PIXELS[number:] for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        rows = [row for (row,) in pool.map(model.predict, images)]
    assert rows == [model.predict(each)[0] for each in images]
    wanted = next(n for n, name in enumerate(model.labels) if name != rows[0]["label"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.network.compile(keras.optimizers.Adam(0.02), loss)
    model.network.fit(model.preprocess(images), np.full(8, wanted), epochs=10, verbose=0)
    assert model.predict(PIXELS)[0]["label"] == model.labels[wanted]


def test_a_loaded_model_follows_variables_that_are_added_later(tmp_path):
    model = official.load(write_vit(tmp_path, "ViTForImageClassification"))
    head, before = model.network.head, model.predict(PIXELS)[0]["probability"]
    head.enable_lora(1)
    head.lora_kernel_b.assign([[3.0, -3.0]])
    after = softmax(model.network(model.preprocess(PIXELS))).max()
    assert model.predict(PIXELS)[0]["probability"] == pytest.approx(after, abs=1e-5) != before


def test_the_convolution_for_single_images_gives_the_same(monkeypatch):
    conv = keras.layers.Conv2D
    layers = [conv(4, 3, 2, "same"), conv(4, 3, dilation_rate=2), conv(4, 1, groups=2)]
    network, images = keras.Sequential(layers), PIXELS[None].astype(np.float32) / 255

    @tf.function(autograph=False)
    def forward(images):
        outputs = tf.identity(network(images))
        single_images.avoid_slow_convolutions()
        return outputs

    expected = network(images)
    monkeypatch.setattr(single_images, "are_slow", lambda: True)
    np.testing.assert_allclose(forward(images), expected, atol=1e-5)
    ops = forward.get_concrete_function(images).graph.get_operations()
    assert [op.type for op in ops].count("Conv3D") == 2


def test_a_published_classifier_takes_texts_and_pairs(classifier):
    model, reference, _ = classifier
    inputs = [*TEXTS, ("good", "bad film")]
    features = model.preprocess(inputs)
    assert features["segment_ids"][-1, :7].tolist() == [0, 0, 0, 1, 1, 1, 0]
    logits = reference.linear("classifier", reference.pooled(**features))
    np.testing.assert_allclose(model.network(features), logits, atol=1e-4)
    rows = model.predict(inputs)
    assert [row["label"] for row in rows] == [model.labels[n] for n in logits.argmax(1)]
    assert [row["probability"] for row in rows] == pytest.approx(softmax(logits, 1).max(1), 1e-4)
    assert model.predict(inputs[-1])[0]["input_pair"] == "bad film"
    for wrong in (b"bytes", [None], ("a", "b", "c")):
        with pytest.raises(InputError, match="this model takes"):
            model.predict(wrong)
    with pytest.raises(InputError, match="not valid Unicode"):
        model.predict("a\ud800")


def test_a_loaded_model_never_opens_a_text_or_bytes_as_a_file(classifier, vit, tmp_path):
    model, _, folder = classifier
    (notes := tmp_path / "notes.txt").write_text("good\nbad\n")
    inputs = ["film", str(notes)]
    assert [row["input"] for row in model.predict(inputs)] == inputs
    assert len(model.embed(inputs)) == len(model.preprocess(inputs)["input_ids"]) == 2
    for rows in (model.predict(["film", notes]), official.utils.predict(folder, inputs)):
        assert [row["input"] for row in rows] == ["film", "good", "bad"]
    assert os.fspath(*texts.with_files("ram://a/notes.txt")) == "ram://a/notes.txt"
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert "damaged" in vit.predict(bytes(tmp_path / "a.png"))[0]["error"]


def test_a_published_classifier_reads_texts_as_its_tokenizer_file_does(classifier, log):
    model, reference, folder = classifier
    inputs = ["good " * 600 + "bad " * 600, ("film " * 700, "bad " * 701), ("good", "")]
    tokenizer = catalog.open_model(str(folder)).serving.tokenized().tokenizer
    rows = tokenizer.encode_batch(inputs)
    assert len(rows[0]) < 600 and sum(rows[2].attention_mask) == 4
    fields = {"input_ids": "ids", "input_mask": "attention_mask", "segment_ids": "type_ids"}
    features = {name: np.array([getattr(x, field) for x in rows]) for name, field in fields.items()}
    np.testing.assert_equal(model.preprocess(inputs), features)
    shares = softmax(reference.linear("classifier", reference.pooled(**features)), 1).max(1)
    assert [row["probability"] for row in model.predict(inputs)] == pytest.approx(shares, 1e-4)
    assert "2 texts are cut" in log.text


def test_a_published_tagger_and_answerer_use_their_heads(tmp_path, log):
    text, tags = "the film is good", {"0": "B-A", "1": "B-B"}
    model, reference = with_head(tmp_path / "a", "BertForTokenClassification", labels=tags)
    logits = reference.linear("classifier", reference.sequence(**model.preprocess(text)))[0, 1:-1]
    assert model.predict(text)[0]["label"] == ["AB"[n] for n in logits.argmax(1)]
    model, reference = with_head(tmp_path / "b", "BertForQuestionAnswering", "qa_outputs")
    tokens = reference.sequence(**model.preprocess(("what", text)))[0, 3:-1]
    starts, ends = reference.linear("qa_outputs", tokens).T
    _, first, last = max((starts[a] + ends[b], a, b) for a in range(4) for b in range(a, 4))
    assert model.predict(("what", text))[0]["label"] == " ".join(text.split()[first : last + 1])
    model.predict([("what", text)] * 2, top_k=2)
    assert log.text.count("top_k has no effect") == 1


@pytest.mark.parametrize(
    ("config", "modules"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, ["Normalize"]),
        ({"pooling_mode": "mean"}, []),
        ({"pooling_mode_mean_tokens": True}, ["Dense"]),
    ],
)
def test_embeddings_are_as_sentence_transformers_files_say(tmp_path, config, modules):
    (bert.write_hugging_face(tmp_path) / "Pooling").mkdir()
    listed = [{"type": f"models.{name}", "path": name} for name in ("Pooling", *modules)]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "Pooling/config.json").write_text(json.dumps(config))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    model = official.load(tmp_path)
    if "Dense" in modules:
        with pytest.raises(InputError, match="a Dense module"):
            model.embed(TEXTS)
        return
    features = model.preprocess(TEXTS)
    lengths, tokens = (
        features["input_mask"].sum(1),
        bert.Reference(bert.tensors()).sequence(**features),
    )
    assert lengths.tolist() == [6, 3, 8]
    for found, own, length in zip(model.embed(TEXTS), tokens, lengths, strict=True):
        joined = np.concatenate([own[0], own[:length].max(0)])
        expected = joined / np.linalg.norm(joined) if modules else own[:length].mean(0)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_tables_other_columns_are_kept(classifier, vit, tmp_path, log):
    (tmp_path / "a.csv").write_text("id,text,label\n007,good,yes\n008,bad,\n")
    (tmp_path / "b.csv").write_text("text,date\nfilm,today\n")
    paths = [classifier[2], tmp_path / "a.csv", tmp_path / "b.csv", "--output", tmp_path / "o.csv"]
    for _ in range(2):  # the second time, it replaces its own table
        predict.main(list(map(str, paths)))
    header, *rows = csv.reader((tmp_path / "o.csv").read_text().splitlines())
    assert header == ["input", "label", "probability", "id", "table_label"]
    assert [row[3:] for row in rows] == [["007", "yes"], ["008", ""], ["", ""]]
    assert "['date']" in log.text
    Image.fromarray(PIXELS).save(tmp_path / "p1.png")
    (tmp_path / "c.csv").write_text("image_id,site\np1,north\n")
    assert vit.predict(tmp_path / "c.csv")[0].items() > {("image_id", "p1"), ("site", "north")}
    assert classifier[0].predict(tmp_path / "b.csv", columns="date")[0]["input"] == "today"


def test_stored_runs_of_other_families_load():
    stored = ROOT / "tests/stored"
    assert official.load(stored / "format_1_imagenet").embed(PIXELS).shape[0] == 1
    generator = official.load(stored / "format_1_dcgan")
    assert isinstance(generator.network, keras.Model)
    with pytest.raises(InputError, match="neither texts nor files"):
        generator.predict(PIXELS)
