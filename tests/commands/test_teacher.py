"""`--teacher`: a new model whose token embeddings start from another model's."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks import results
from samples import TOKENS, prepare, same_weights, train, weights, write_vocabulary
from tokenizers import Tokenizer, models, pre_tokenizers

import forerun
from forerun import UserError
from forerun.data.corpus.vocabulary import SPECIAL_TOKENS, Vocabulary, load_vocabulary
from forerun.tasks.mlm.teacher import teacher_ids

KINDS = 4
EMBEDDINGS = "model.embeddings.tok_embeddings.weight"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """An encoder without a head, whose tokens are of four kinds that no corpus would suggest."""
    folder = tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    shape = {"hidden_size": 192, "num_hidden_layers": 1, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(TOKENS), **shape))
    table = model.embeddings.word_embeddings.weight.detach()
    table += 0.1 * torch.randn(KINDS, 192)[torch.arange(len(TOKENS)) % KINDS]
    model.save_pretrained(folder)
    write_vocabulary(folder / "vocab.txt")
    return str(folder)


@pytest.fixture
def job(job, teacher):
    return job | {
        "bert_config_file": None,
        "vocab_file": None,
        "teacher": teacher,
        "num_train_steps": 2,
    }


def likeness_within_kinds(run):
    """The mean cosine of two tokens of one kind, less that of two others."""
    vocabulary, table = load_vocabulary(run / "model"), weights(run)[EMBEDDINGS]
    words = [word for word in TOKENS if word in {*vocabulary.tokens} - {*SPECIAL_TOKENS}]
    rows = F.normalize(torch.as_tensor(table)[list(map(vocabulary.id_of, words))])
    kinds = torch.tensor([TOKENS.index(word) % KINDS for word in words])
    cosines, is_alike = rows @ rows.T, kinds[:, None] == kinds
    return cosines[is_alike & ~torch.eye(len(rows), dtype=bool)].mean() - cosines[~is_alike].mean()


def test_the_model_takes_the_teachers_vocabulary_and_what_it_knows(job, teacher, tmp_path, caplog):
    caplog.set_level("INFO", "forerun")
    model = train(job)["model"]
    assert transformers.AutoTokenizer.from_pretrained(model).vocab_size == len(TOKENS)
    assert f"it has {len(TOKENS)} of the {len(TOKENS)} tokens" in caplog.text
    assert "WARNING" not in caplog.text
    forerun.export(forerun.ExportSettings(checkpoint=model, dir=tmp_path / "export"))
    card = (tmp_path / "export/README.md").read_text()
    assert "started from those of `teacher0`" in card and teacher not in card

    train(job, teacher=None, vocab_file=teacher, output_dir=tmp_path / "alone")
    assert likeness_within_kinds(job["output_dir"]) > 0.3
    assert abs(likeness_within_kinds(tmp_path / "alone")) < 0.1


@pytest.mark.parametrize("context_start", [True, False])
def test_a_vocabulary_of_ones_own_is_matched_by_text(job, tmp_path, context_start):
    reordered = write_vocabulary(tmp_path / "own.txt", [*reversed(TOKENS), "\u0e01"])
    train(job, vocab_file=reordered, context_start=context_start)
    assert likeness_within_kinds(job["output_dir"]) > 0.3


def test_a_trained_vocabulary_and_a_token_store_keep_their_own(job, tmp_path):
    def size(name, **changes):
        model = train(job, output_dir=tmp_path / name, **changes)["model"]
        assert likeness_within_kinds(tmp_path / name) > 0.3
        return len(load_vocabulary(model))

    trained = size("a", vocab_size=200, data_dir=tmp_path / "store")
    assert trained != len(TOKENS)
    assert size("b", input_files=(), data_dir=tmp_path / "store") == trained
    assert size("c", data_dir=tmp_path / "store") == trained


def test_prepare_takes_the_teachers_vocabulary_too(job, teacher, tmp_path):
    store = prepare(job["input_files"], tmp_path / "store", teacher=teacher, add_tokens="2")
    assert store.vocabulary.tokens[:-2] == TOKENS


def test_a_model_of_another_family_can_teach(job, teacher, tmp_path):
    shape = {"embedding_size": 24, "hidden_size": 32, "num_hidden_layers": 1}
    config = transformers.ElectraConfig(vocab_size=len(TOKENS), **shape)
    model = transformers.ElectraModel(config)
    model.embeddings.word_embeddings.weight.detach().add_(torch.eye(KINDS, 24).repeat(10, 1))
    model.save_pretrained(tmp_path / "electra")
    write_vocabulary(tmp_path / "electra/vocab.txt")
    train(job, teacher=str(tmp_path / "electra"))
    assert likeness_within_kinds(job["output_dir"]) > 0.3


def test_tokens_are_matched_across_kinds_of_tokenizer():
    def wordpiece(*tokens, lower_case=True):
        return Vocabulary.from_tokens([*SPECIAL_TOKENS, *tokens], lower_case=lower_case)

    def without_decoder(pre_tokenizer, *tokens):
        entries = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", *tokens]
        tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(entries)}, []))
        tokenizer.pre_tokenizer = pre_tokenizer
        return Vocabulary.from_tokenizer(tokenizer)

    def taught(student, teacher):
        spellings = ([teacher.tokens[n] for n in ids] for ids in teacher_ids(student, teacher))
        return [" ".join(each) for each in spellings]

    specials = list(SPECIAL_TOKENS)
    pieces = wordpiece("walk", "ing", "##ing", ".", "##.", "的", "##的")
    entries = "Ġwalk", "ĠWalk", "ing", "Ġwalking", "Ġrun", "Ã", "Ġ", ".", "Ġ.", "çļĦ"
    bpe = without_decoder(pre_tokenizers.ByteLevel(), *entries)
    expected = ["walk", "walk", "##ing", "walk ##ing", "", "", "", ".", ".", "的"]
    assert taught(bpe, pieces) == specials + expected
    assert taught(wordpiece("Walk", "##ing", ".", "##.", "的", lower_case=False), bpe)[4:] == [
        *("<mask>", "ĠWalk", "ing", ".", "", "çļĦ")
    ]
    assert taught(without_decoder(pre_tokenizers.ByteLevel(), "Ã"), bpe)[5:] == ["Ã"]
    spaced = without_decoder(pre_tokenizers.Metaspace(), "▁walk", "ing", "的")
    assert taught(spaced, pieces) == [*specials, "walk", "##ing", "的"]
    assert taught(wordpiece("walk", "的"), spaced)[5:] == ["▁walk", "的"]


def test_a_resume_and_a_branch_need_no_teacher(job, teacher, tmp_path):
    job |= {"teacher": str(shutil.copytree(teacher, tmp_path / "moved")), "num_train_steps": 4}
    train(job, output_dir=tmp_path / "whole")
    train(job, stop_after_step=2)
    shutil.rmtree(job["teacher"])
    train(job)
    assert same_weights(job["output_dir"], tmp_path / "whole")
    branch = {"resume_from": job["output_dir"], "output_dir": tmp_path / "branch"}
    assert train(branch, num_train_steps=5)["step"] == 5
    with pytest.raises(UserError, match="--teacher"):
        train(job, teacher=teacher, num_train_steps=6)


def test_two_ranks_start_as_one_does(job, tmp_path):
    alone = train(job, output_dir=tmp_path / "alone")["masked_lm_loss"]
    losses = results(2, lambda rank: train(job)["masked_lm_loss"])
    assert losses == pytest.approx([alone, alone], abs=1e-3)


def test_what_cannot_be_a_teacher_is_refused(job, teacher, vocab_file, tmp_path):
    with pytest.raises(UserError, match="--teacher is for a new model"):
        train(job, init_checkpoint=teacher)
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "vocab.txt").unlink()
    with pytest.raises(UserError, match="other: has no vocabulary"):
        train(job, teacher=str(other))
    write_vocabulary(other / "vocab.txt", [*SPECIAL_TOKENS, "\u0e01"])
    with pytest.raises(UserError, match="other: knows no token of the corpus"):
        train(job, teacher=str(other), vocab_file=vocab_file)

    records = {"input_files": job["input_files"], "vocab_file": vocab_file, "max_seq_length": 32}
    forerun.prepare(forerun.PrepareSettings(**records, output_tfrecord_dir=tmp_path / "records"))
    with pytest.raises(UserError, match="--teacher needs the --vocab_file"):
        train(job, input_files=(), train_tfrecord_dir=tmp_path / "records")


def test_a_teacher_that_only_spells_the_corpus_is_warned_of(job, teacher, vocab_file, caplog):
    letters = sorted({*"".join(TOKENS).lower()} - {*"#[]"})
    speller = shutil.copytree(teacher, job["output_dir"].with_name("speller"))
    entries = [*SPECIAL_TOKENS, *letters, *(f"##{each}" for each in letters)]
    write_vocabulary(speller / "vocab.txt", entries[: len(TOKENS)])
    train(job, teacher=str(speller), vocab_file=vocab_file)
    assert "a teacher that knows its language would help more" in caplog.text
