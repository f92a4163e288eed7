"""The encoders that run as transformers' own modules, judged by transformers."""

import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from ranks import results
from samples import SMALL_BERT, make_documents, train

import forerun
from forerun.cli.main import main
from forerun.data.corpus.vocabulary import CLS, MASK, load_vocabulary
from forerun.models.pretrained import Pretrained

SHAPE = {key: value for key, value in SMALL_BERT.items() if key != "model_type"}
FAMILIES = {
    "albert": {"embedding_size": 8},
    "electra": {"embedding_size": 8},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p"], "type_vocab_size": 0},
    "mpnet": {},
}
TEXTS = ["the red one", "a cat", "Naïve café owners pay 1234567 €."]


@pytest.fixture
def saved(encoder, tmp_path):
    def save(kind):
        torch.manual_seed(0)
        options = SHAPE | FAMILIES[kind] | {"initializer_range": 0.1}
        config = transformers.AutoConfig.for_model(kind, **options)
        model = transformers.AutoModelForMaskedLM.from_config(config)
        model.save_pretrained(tmp_path / kind)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(f"{encoder}/{name}", tmp_path / kind)
        return tmp_path / kind

    return save


def continuing(job, folder):
    kept = {key: value for key, value in job.items() if key != "bert_config_file"}
    return kept | {"init_checkpoint": folder, "num_train_steps": 4, "max_seq_length": 24}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_continued_and_fine_tuned_and_transformers_agrees(
    kind, saved, job, tmp_path, caplog
):
    summary = train(continuing(job, saved(kind)), learning_rate=0.01, num_train_steps=16)
    assert "slower path, and it lacks --compile" in caplog.text
    assert summary["masked_lm_loss"] < summary["before_training"]["masked_lm_loss"]
    auto = transformers.AutoModelForMaskedLM
    _, loading = auto.from_pretrained(summary["model"], output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]

    texts = [each[0] for each in make_documents(16)]
    scores = torch.arange(len(texts)) / 7
    rows = zip(texts, scores.tolist(), strict=True)
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{t},{s}\n" for t, s in rows))
    tuned = forerun.finetune(
        forerun.FinetuneSettings(
            model=summary["model"],
            train_file=data,
            eval_file=data,
            output_dir=tmp_path / "tuned",
            max_seq_length=24,
            max_epochs=2,
            device="cpu",
        )
    )
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tuned["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned["model"])
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    error = (judge(**inputs).logits[:, 0] - scores).square().mean()
    assert tuned["loss"] == pytest.approx(error.item(), rel=1e-4)


def test_a_stopped_run_resumes_on_another_number_of_ranks(saved, job, tmp_path):
    job = continuing(job, saved("electra")) | {"dropout": 0.0}
    alone = train(job, output_dir=tmp_path / "alone", gradient_checkpointing=True)
    results(2, lambda rank: train(job, sharding="fsdp", stop_after_step=2))
    resumed = train(job)
    assert resumed["masked_lm_loss"] == pytest.approx(alone["masked_lm_loss"], abs=1e-4)
    assert resumed["before_training"] == pytest.approx(alone["before_training"])


@pytest.mark.parametrize("flag", ["compile", "trace", "gradient_checkpointing", "add_tokens"])
def test_an_option_that_the_family_lacks_is_refused(flag, saved, job):
    with pytest.raises(forerun.UserError, match=f"--{flag} cannot be used.*albert"):
        train(continuing(job, saved("albert")), **{flag: 2 if flag == "add_tokens" else True})


def test_a_models_own_code_is_never_run(saved):
    folder = saved("electra")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModel"], "own.Model")
    (folder / "config.json").write_text(json.dumps(config))
    assert type(Pretrained(folder).load().body) is transformers.ElectraModel
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(forerun.UserError, match="never runs a model's own code"):
        Pretrained(folder)


@pytest.mark.parametrize(
    "name", ["albert/albert-base-v2", "sentence-transformers/all-mpnet-base-v2"]
)
def test_a_public_tokenizer_keeps_its_ids_through_an_export(name, download, tmp_path):
    download(name, "tokenizer.json")
    vocabulary, original = load_vocabulary(name), transformers.AutoTokenizer.from_pretrained(name)
    vocabulary.save(tmp_path)
    shutil.copy(download(name, "config.json"), tmp_path)
    expected = original(TEXTS[2], TEXTS[0])["input_ids"]
    assert vocabulary.tokenizer.encode(TEXTS[2], TEXTS[0]).ids == expected
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(TEXTS[2], TEXTS[0])["input_ids"] == expected
    special = [vocabulary.id_of(CLS), vocabulary.id_of(MASK)]
    assert special == [original.cls_token_id, original.mask_token_id]


def test_alberts_own_command_line_trains_an_albert(material, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        input=material / "train.txt",
        model_prefix=tmp_path / "pieces",
        vocab_size=45,
        hard_vocab_limit=False,
        control_symbols="[CLS],[SEP],[MASK]",
        pad_id=0,
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
        num_threads=1,
    )
    shape = SHAPE | {"vocab_size": 45, "embedding_size": 8, "num_hidden_groups": 1}
    (tmp_path / "albert_config.json").write_text(json.dumps(shape))
    pieces = f"--spm_model_file={tmp_path}/pieces.model --vocab_file={tmp_path}/pieces.vocab"
    prepare = f"prepare --input_file={material}/eval.txt --output_file={tmp_path}/a.tfrecord"
    assert main(f"{prepare} {pieces} --max_seq_length=24 --dupe_factor=1".split()) == 0
    command = (
        f"train --input_file={tmp_path}/a.tfrecord --output_dir={tmp_path}/run {pieces} "
        f"--albert_config_file={tmp_path}/albert_config.json --train_batch_size=4 "
        "--num_train_steps=2 --num_warmup_steps=1 --do_eval --max_eval_steps=1"
    )
    assert main(command.split()) == 0
    assert "sentence_order_accuracy" in (tmp_path / "run/eval_results.txt").read_text()
    model, loading = transformers.AlbertForPreTraining.from_pretrained(
        tmp_path / "run/model", output_loading_info=True
    )
    assert not loading["missing_keys"] and model.config.hidden_act == "gelu_new"
    sentence = make_documents(1)[0][0].lower()
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model")).encode(sentence)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert exported(sentence)["input_ids"][1:-1] == own
