"""What a fine-tuned model gets right and wrong, from its run's `evaluation.json`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json
from forerun.reporting.pages.parts import MarkedTexts, Matrix, Part, Span, Table
from forerun.reporting.runs.data import RunData
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

_MAX_CLASSES = 100
_MARKS = (
    "Green: found, with the right label. Orange: in the file, but missed. "
    "Struck out: what the model gave instead, or besides."
)


def evaluation_details(runs: Sequence[RunData]) -> Iterator[Part]:
    """Of several runs only the figures by class are shown, each folded away under its name."""
    for run in runs:
        if not (path := RunFolder(run.folder).evaluation_file).is_file():
            continue
        stored = read_versioned_json(path, FORMAT_VERSION, limit=1 << 24)
        try:
            if len(runs) == 1:
                yield from _parts(stored)
            elif stored.get("classes"):
                yield _classes(stored["classes"], f"By label: {run.name}", is_folded=True)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"is damaged ({type(error).__name__}: {error}); delete it"
            raise UserError(cause, path) from None


def _parts(stored: Mapping[str, Any]) -> Iterator[Part]:
    if classes := stored.get("classes"):
        yield _classes(classes, "By label")
    if confusion := stored.get("confusion"):
        labels = list(map(str, confusion["labels"]))
        rows = zip(labels, confusion["counts"], strict=True)
        note = "A row is a true label and a column a prediction. The shade is the share of its row."
        if len(labels) < len(classes or ()):
            note += f" These are the {len(labels)} commonest labels."
        yield Matrix("Confusion", labels, [list(map(int, row)) for _, row in rows], note)
    if mistakes := stored.get("mistakes"):
        yield _mistakes(mistakes)
    if sentences := stored.get("sentences"):
        yield MarkedTexts("The first sentences with tags", list(map(_marked, sentences)), _MARKS)
    if searches := stored.get("searches"):
        rows_of_hits = [
            [
                "" if rank > 1 else str(search["query"]),
                str(rank),
                "yes" if hit["is_relevant"] else "no",
                _shortened(str(hit["text"])),
            ]
            for search in searches
            for rank, hit in enumerate(search["hits"], 1)
        ]
        header = "Query", "Rank", "Relevant", "Document"
        yield Table("The first queries and their best hits", header, rows_of_hits, "<><<")


def _classes(classes: Sequence[Mapping[str, Any]], title: str, is_folded: bool = False) -> Table:
    rows = [
        [
            str(each["label"]),
            f"{int(each['support']):,}",
            *(f"{each[key]:.1%}" for key in ("precision", "recall", "f1")),
        ]
        for each in classes[:_MAX_CLASSES]
    ]
    note = f"These are the commonest of {len(classes):,} labels." if classes[_MAX_CLASSES:] else ""
    header = "Label", "In the file", "Precision", "Recall", "F1"
    return Table(title, header, rows, "<>", note, is_folded)


def _mistakes(mistakes: Sequence[Mapping[str, Any]]) -> Table:
    """A regression's mistakes have an `error`, and all others the model's confidence."""
    is_regression = "error" in mistakes[0]
    rows = [
        [
            " ‖ ".join(str(each[key]) for key in ("text", "text_pair") if key in each),
            _label(each["label"]),
            _label(each["prediction"]),
            f"{each['error']:.3g}" if is_regression else f"{each['score']:.1%}",
        ]
        for each in mistakes
    ]
    title, last = "The most confident mistakes", "Confidence"
    if is_regression:
        title, last = "The largest errors", "Error"
    note = "Some of these may be mistakes in the file's labels."
    return Table(title, ("Text", "In the file", "Predicted", last), rows, "<<<>", note)


def _label(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(dict.fromkeys(map(str, value))) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value) or "none"


def _shortened(text: str, length: int = 200) -> str:
    return text if len(text) <= length else text[:length] + "…"


def _marked(sentence: Mapping[str, Any]) -> list[str | Span]:
    """Spans that overlap become one mark, which names what each side has there."""
    text = str(sentence["text"])
    true, predicted = (
        {(int(start), int(end), str(label)) for start, end, label in sentence[side]}
        for side in ("true", "predicted")
    )
    groups: list[list[tuple[int, int, str]]] = []
    for span in sorted(true | predicted):
        if groups and span[0] < max(end for _, end, _ in groups[-1]):
            groups[-1].append(span)
        else:
            groups.append([span])
    pieces: list[str | Span] = []
    reached = 0
    for group in groups:
        first, last = group[0][0], max(end for _, end, _ in group)
        names = {
            span: span[2] if span[:2] == (first, last) else f"{span[2]}: {text[span[0] : span[1]]}"
            for span in group
        }
        wanted = [names[span] for span in group if span in true]
        wrong = [names[span] for span in group if span not in true]
        is_right = all(span in true and span in predicted for span in group)
        pieces += [text[reached:first], Span(text[first:last], wanted, wrong, is_right)]
        reached = last
    return [*pieces, text[reached:]]
