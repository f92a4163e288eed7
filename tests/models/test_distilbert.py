import json

import pytest
import samples
import torch
import transformers
from judging import assert_close, judge_results, own_results, random_batch, shaken_pair

import forerun
from forerun.models.pretrained import Pretrained, export_model
from forerun.models.registry import empty_model

SHAPE = {"vocab_size": 50, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}
POSITIONS = "distilbert.embeddings.position_embeddings.weight"


def new_judge(**changes):
    torch.manual_seed(0)
    return transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**SHAPE | changes))


def loaded(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


@pytest.mark.parametrize("changes", [{}, {"activation": "relu"}], ids=str)
def test_logits_and_gradients_are_those_of_transformers_also_after_export(tmp_path, changes):
    model, judge = shaken_pair(tmp_path / "theirs", new_judge(**changes))
    batch = random_batch(50, segments=1)

    def results(peer):
        logits, loss, gradients = judge_results(peer, batch)
        del gradients["vocab_projector.weight"]  # It is tied to the token embeddings.
        return logits, loss, gradients

    expected = results(judge)
    assert_close(own_results(model, batch), expected)
    export_model(tmp_path / "ours", model, None, None)
    assert_close(results(loaded(transformers.AutoModelForMaskedLM, tmp_path / "ours")), expected)
    assert Pretrained(tmp_path / "ours").config == model.config


def test_new_sinusoidal_positions_are_those_of_transformers(tmp_path):
    judge = new_judge(sinusoidal_pos_embds=True)
    judge.save_pretrained(tmp_path)
    model, generator = empty_model(Pretrained(tmp_path).config), torch.Generator()
    model.initialize(generator)
    assert model.aim_at_neighbours(generator) == 0
    assert_close(model.embeddings.positions.weight, judge.state_dict()[POSITIONS], 1e-6)


@pytest.mark.parametrize("sinusoidal", [False, True])
def test_it_is_continued_evaluated_exported_and_fine_tuned(tmp_path, vocab_file, sinusoidal):
    words = vocab_file.read_text().split()
    start = new_judge(vocab_size=len(words), sinusoidal_pos_embds=sinusoidal)
    start.save_pretrained(tmp_path / "start")
    texts = [" ".join(words[-1 - n % 7 - k] for k in range(2 + n % 5)) for n in range(40)]
    (text := tmp_path / "text.txt").write_text("\n\n".join(texts))
    common = {"device": "cpu", "precision": "fp32", "max_seq_length": 16, "global_batch_size": 8}
    trained = samples.call(
        "train",
        common,
        init_checkpoint=tmp_path / "start",
        vocab_file=vocab_file,
        input_files=text,
        eval_files=text,
        num_train_steps=3,
        output_dir=tmp_path / "run",
    )
    exported = forerun.export(
        forerun.ExportSettings(checkpoint=tmp_path / "run", dir=tmp_path / "m")
    )
    scored = forerun.evaluate(
        forerun.EvalSettings(model=exported, eval_files=text, precision="fp32")
    )
    assert scored["masked_lm_loss"] == pytest.approx(trained["masked_lm_loss"], abs=1e-4)
    positions = loaded(transformers.AutoModelForMaskedLM, exported).state_dict()[POSITIONS]
    assert positions.equal(start.state_dict()[POSITIONS]) == sinusoidal

    pairs, labels = (texts, texts[::-1]), torch.arange(40) % 2
    rows = [{"premise": a, "hypothesis": b} for a, b in zip(*pairs, strict=True)]
    lines = [json.dumps(row | {"label": "ab"[y]}) for row, y in zip(rows, labels, strict=True)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    files = {"train_file": file, "eval_file": file, "output_dir": tmp_path / "tuned"}
    tuned = samples.call("finetune", common | files, model=exported, learning_rate=1e-2)
    classifier = loaded(transformers.AutoModelForSequenceClassification, tuned["model"])
    assert type(classifier) is transformers.DistilBertForSequenceClassification
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned["model"])
    encoded = tokenizer(*pairs, padding=True, truncation=True, max_length=16, return_tensors="pt")
    assert "token_type_ids" not in encoded
    assert classifier(**encoded, labels=labels).loss.item() == pytest.approx(
        tuned["loss"], abs=1e-5
    )
