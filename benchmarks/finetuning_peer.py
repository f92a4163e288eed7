"""Fine-tuning in transformers' own way: its heads, its tokenizer's alignment and its Trainer.

It has length grouping, fused AdamW and forerun's settings of the allocator and of denormals. It
shares forerun's file readers and SQuAD's answer scores; seqeval and scikit-learn judge the rest.
"""

import time
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score

from forerun.data.labelled import read_labelled
from forerun.data.labelled.entities import spell_entities
from forerun.data.labelled.labels import Classes
from forerun.data.labelled.questions import read_questions
from forerun.data.labelled.tagged import read_tagged, tag_names
from forerun.settings.finetune import LabelSettings
from forerun.tasks.finetune.metrics import answer_scores
from forerun.training import hardware

IGNORED = -100


def rows_of(encoded, **labels):
    names = [name for name in ("input_ids", "token_type_ids", "attention_mask") if name in encoded]
    columns = {name: encoded[name] for name in names} | labels
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def sentences(model, tokenizer, files, problem, length):
    """This and the next two return the model, the collator, both sets, and a scoring function."""
    found = [read_labelled(path, LabelSettings(train_file=path)) for path in files]
    names, sets = found[0].classes(problem), []
    for each in found:
        if problem == "multilabel":
            chosen = each.label_sets(Classes(names))
            labels = [[float(n in row) for n in range(len(names))] for row in chosen]
        else:
            labels = each.targets(names)
        texts = map(list, zip(*each.texts, strict=True))
        sets.append(rows_of(tokenizer(*texts, truncation=True, max_length=length), labels=labels))

    def score(logits):
        if problem == "regression":
            return {"spearman": float(spearmanr(logits.ravel(), labels).statistic)}
        if problem == "classification":
            return {"accuracy": float(np.mean(logits.argmax(1) == labels))}
        return {
            f"{kind}_f1": f1_score(labels, logits > 0, average=kind, zero_division=0)
            for kind in ("micro", "macro")
        }

    kind = {"problem_type": "multi_label_classification"} if problem == "multilabel" else {}
    head = transformers.AutoModelForSequenceClassification
    model = head.from_pretrained(model, num_labels=len(names or "1"), **kind)
    return model, transformers.DataCollatorWithPadding(tokenizer), sets, score


def tagging(model, tokenizer, files, problem, length):
    found = [read_tagged(path, LabelSettings(train_file=path))[1] for path in files]
    names, sets = tag_names(found[0] + found[1], files[0]), []
    for each in found:
        words = [[one.text[start:end] for start, end in one.words] for one in each]
        encoded = tokenizer(words, is_split_into_words=True, truncation=True, max_length=length)
        labels = []
        for row, sentence in enumerate(each):
            owners = encoded.word_ids(row)
            pairs = zip(owners, [None, *owners], strict=False)
            firsts = [None if word == last else word for word, last in pairs]
            labels.append([IGNORED if n is None else names.index(sentence.tags[n]) for n in firsts])
        sets.append(rows_of(encoded, labels=labels))

    def score(logits):
        true = [[names[n] for n in row if n != IGNORED] for row in labels]
        guesses = [
            [names[guess] for guess, n in zip(best, row, strict=False) if n != IGNORED]
            for best, row in zip(logits.argmax(2), labels, strict=True)
        ]
        entities = {"f1": seqeval.f1_score(true, guesses)} if spell_entities(names) else {}
        return entities | {"accuracy": seqeval.accuracy_score(true, guesses)}

    head = transformers.AutoModelForTokenClassification
    model = head.from_pretrained(model, num_labels=len(names))
    return model, transformers.DataCollatorForTokenClassification(tokenizer), sets, score


def answering(model, tokenizer, files, problem, length):
    sets = []
    for path in files:
        questions = read_questions(path, LabelSettings(train_file=path))[1]
        encoded = tokenizer(
            [each.question for each in questions],
            [each.context for each in questions],
            truncation="only_second",
            max_length=length,
            stride=length // 3,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        owners, starts, ends, passages = encoded["overflow_to_sample_mapping"], [], [], []
        for row, offsets in enumerate(encoded["offset_mapping"]):
            inside = [n for n, part in enumerate(encoded.sequence_ids(row)) if part == 1]
            first = questions[owners[row]].start
            last = first + len(questions[owners[row]].answers[0])
            holds = offsets[inside[0]][0] <= first and last <= offsets[inside[-1]][1]
            starts.append(max(n for n in inside if offsets[n][0] <= first) if holds else 0)
            ends.append(min(n for n in inside if offsets[n][1] >= last) if holds else 0)
            passages.append({n: offsets[n] for n in inside})
        sets.append(rows_of(encoded, start_positions=starts, end_positions=ends))

    def score(logits):
        best = {}
        for owner, offsets, start, end in zip(owners, passages, *logits, strict=True):
            firsts, lasts = (sorted(offsets, key=side.__getitem__)[-20:] for side in (start, end))
            spans = [(start[a] + end[b], a, b) for a in firsts for b in lasts if 0 <= b - a < 30]
            for value, a, b in spans:
                text = questions[owner].context[offsets[a][0] : offsets[b][1]]
                best[owner] = max(best.get(owner, (-np.inf, "")), (value, text))
        pairs = [answer_scores(best.get(n, (0, ""))[1], q.answers) for n, q in enumerate(questions)]
        return dict(zip(("exact_match", "f1"), np.mean(pairs, axis=0).tolist(), strict=True))

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
    return model, transformers.DataCollatorWithPadding(tokenizer), sets, score


class Stopwatch(transformers.TrainerCallback):
    started = ended = None

    def on_step_begin(self, *_, **__):
        self.started = self.started or time.perf_counter()

    def on_step_end(self, *_, **__):
        self.ended = time.perf_counter()


def finetune(settings, folder):
    """Repeat a run of forerun from the `settings` in its `run.json`. Return the metrics, and the
    seconds from the start of the first step to the end of the last."""
    hardware.tune_process(torch.device("cpu"))
    transformers.set_seed(settings["seed"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, problem = settings["model"], settings["problem"]
    files = [LabelSettings(train_file=settings[f]).train_file for f in ("train_file", "eval_file")]
    prepare = {"tagging": tagging, "qa": answering}.get(problem, sentences)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, collator, sets, score = prepare(
        name, tokenizer, files, problem, settings["max_seq_length"]
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and settings["dropout"] is not None:
            module.p = settings["dropout"]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=settings["max_epochs"],
        per_device_train_batch_size=settings["global_batch_size"],
        per_device_eval_batch_size=settings["global_batch_size"],
        learning_rate=settings["learning_rate"],
        weight_decay=settings["weight_decay"],
        warmup_steps=0.05,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        dataloader_drop_last=True,
        seed=settings["seed"],
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    watch = Stopwatch()
    trainer = transformers.Trainer(model, arguments, collator, sets[0], callbacks=[watch])
    trainer.remove_callback(transformers.PrinterCallback)
    # Trainer sorts fewer batches together in a small set, which would pad a sample more than the
    # whole set that it stands for.
    utilities = transformers.trainer_pt_utils
    grouping = partial(utilities.get_length_grouped_indices, mega_batch_mult=50)
    with (
        hardware.flushed_to_zero(),
        patch.object(utilities, "get_length_grouped_indices", grouping),
    ):
        trainer.train()
    # Grouping would shuffle the predictions too.
    arguments.train_sampling_strategy, arguments.dataloader_drop_last = "random", False
    metrics = score(trainer.predict(sets[1]).predictions)
    return metrics | {"step": trainer.state.global_step, "seconds": watch.ended - watch.started}
