"""`export`: every problem in onnxruntime against `predict`, the check itself, and the card."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import yaml
from samples import SMALL_BERT, SMALL_MODERNBERT, make_documents, train

import forerun
from forerun.models.onnx_files import Sample, write_onnx

TEXTS = [each[0] for each in make_documents(24)]
RECORDS = {
    "classification": lambda n, text: {"text": text, "label": "abc"[n % 3]},
    "regression": lambda n, text: {"text": text, "label": 1000.5 * n},
    "multilabel": lambda n, text: {"text": text, "labels": ["a", "b", "c"][n % 3 :]},
    "tagging": lambda n, text: {
        "tokens": text.split(),
        "tags": ["B-X" if len(word) % 2 else "O" for word in text.split()],
    },
    "qa": lambda n, text: {
        "question": TEXTS[n - 1],
        "context": text,
        "answers": {"text": text.split()[:1], "answer_start": [0]},
    },
    "embedding": lambda n, text: {"anchor": text, "positive": TEXTS[n - 1]},
}


def export(model, folder, **flags):
    return forerun.export(forerun.ExportSettings(checkpoint=str(model), dir=folder, **flags))


def served(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(*texts, padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return inputs, [torch.from_numpy(each) for each in session.run(None, dict(inputs))]


@pytest.fixture(scope="module")
def tuned(material, tmp_path_factory):
    """Tracing takes seconds for each layer, so these have one. The tagger is a ModernBERT."""

    def finetune(problem):
        folder = tmp_path_factory.mktemp(problem)
        shape = SMALL_MODERNBERT | {"pad_token_id": 0} if problem == "tagging" else SMALL_BERT
        (folder / "shape.json").write_text(json.dumps(shape | {"num_hidden_layers": 1}))
        files = {"input_files": material / "eval.txt", "vocab_file": material / "vocab.txt"}
        common = {"device": "cpu", "precision": "fp32", "max_seq_length": 64}
        flags = {"bert_config_file": folder / "shape.json", "num_train_steps": 1}
        base = train(files | common | flags, output_dir=folder / "base")["model"]
        rows = (json.dumps(RECORDS[problem](n, text)) + "\n" for n, text in enumerate(TEXTS))
        (data := folder / "data.jsonl").write_text("".join(rows))
        flags = {"train_file": data, "output_dir": folder / "run", "max_epochs": 2}
        return forerun.finetune(forerun.FinetuneSettings(model=base, **common, **flags))

    return finetune


@pytest.mark.parametrize("problem", RECORDS)
def test_onnxruntime_gives_the_outputs_of_predict(problem, tuned, tmp_path):
    summary, texts = tuned(problem), TEXTS[:3]
    folder = export(summary["checkpoint"], tmp_path / "onnx", format="onnx")
    if problem == "qa":
        records = forerun.predict(summary["model"], [(TEXTS[3], text) for text in texts])
        inputs, (starts, ends) = served(folder, [TEXTS[3]] * 3, texts)
        for row, record in enumerate(records):
            inside = [n for n, part in enumerate(inputs.sequence_ids(row)) if part == 1]
            spans = [(first, last) for first in inside for last in inside if first <= last]
            first, last = max(spans, key=lambda span: starts[row, span[0]] + ends[row, span[1]])
            assert record["start"] <= inputs.token_to_chars(row, first).start
            assert record["end"] >= inputs.token_to_chars(row, last).end
        return
    records, (inputs, (outputs,)) = forerun.predict(summary["model"], texts), served(folder, texts)
    names = json.loads((folder / "config.json").read_text()).get("id2label")
    for row, (record, output) in enumerate(zip(records, outputs, strict=True)):
        if problem == "embedding":
            np.testing.assert_allclose(record["embedding"], output, atol=1e-5)
        elif problem == "regression":
            assert record["score"] == pytest.approx(output.item(), rel=1e-5)
        elif problem in ("classification", "multilabel"):
            chances = output.sigmoid() if problem == "multilabel" else output.softmax(0)
            chances = dict(zip(names.values(), chances.tolist(), strict=True))
            assert record["scores"] == pytest.approx(chances, abs=1e-5)
        else:
            words = sorted({*inputs.word_ids(row)} - {None})
            firsts = [inputs.word_to_tokens(row, word).start for word in words]
            assert record["tags"] == [names[str(n)] for n in output[firsts].argmax(1).tolist()]


def test_a_fine_tuned_checkpoint_is_exported_with_its_card(tuned, tmp_path, caplog):
    summary = tuned("classification")
    folder = export(summary["checkpoint"], tmp_path / "hf")
    assert forerun.predict(folder, TEXTS[:2]) == forerun.predict(summary["model"], TEXTS[:2])
    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["pipeline_tag"] == "text-classification"
    assert f"| `accuracy` | {summary['accuracy']:.4f} |" in card
    assert "`data.jsonl`" in card and "| `max_epochs` | `2.0` |" in card
    assert str(tmp_path.parent) not in card

    (folder / "README.md").write_text("mine")
    export(summary["model"], folder, overwrite=True)
    assert (folder / "README.md").read_text() == "mine" and "no model card" in caplog.text
    with pytest.raises(forerun.UserError, match="--int8 needs --format onnx"):
        export(summary["model"], tmp_path / "other", int8=True)

    vocab_file = (folder / "vocab.txt").rename(tmp_path / "vocab.txt")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(forerun.UserError, match="give --vocab_file"):
        export(folder, tmp_path / "whole")
    whole = export(folder, tmp_path / "whole", vocab_file=str(vocab_file))
    assert forerun.predict(whole, TEXTS[:2]) == forerun.predict(summary["model"], TEXTS[:2])


def test_an_encoders_card_gives_the_learning_rate_that_finetune_takes(encoder, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,label\nred,a\nwarm,b\n")
    flags = {"train_file": data, "eval_file": data, "max_epochs": 1, "device": "cpu"}
    forerun.finetune(forerun.FinetuneSettings(model=encoder, output_dir=tmp_path / "run", **flags))
    rate = json.loads((tmp_path / "run/run.json").read_text())["choices"]["learning_rate"]
    card = (export(encoder, tmp_path / "hf") / "README.md").read_text()
    assert f"a learning rate of {rate:g}," in card


@torch.no_grad()
def test_any_module_is_written_in_int8_and_a_wrong_file_is_refused(tmp_path):
    torch.manual_seed(0)
    module, inputs = torch.nn.Linear(128, 128), [torch.randn(size, 128) for size in (3, 1)]
    samples = [Sample({"x": each}, {"y": module(each)}) for each in inputs]
    error = write_onnx(tmp_path, module, samples, {"x": {0: "batch"}}, int8=True)
    assert 1e-4 < error < 0.05
    assert (tmp_path / "model.onnx").stat().st_size < module.weight.nbytes / 3
    samples[1].outputs["y"].mul_(1.01)
    with pytest.raises(forerun.UserError, match=r"off by 0\.99%"):
        write_onnx(tmp_path, module, samples, {"x": {0: "batch"}})
