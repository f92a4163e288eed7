"""Settings for reading and tokenizing text."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.errors import UserError
from forerun.settings.base import Settings, setting

InputFormat = Literal[
    "auto",
    "sentences",
    "paragraphs",
    "wrapped",
    "articles",
    "documents",
    "file",
    "code",
    "html",
    "jsonl",
    "json",
    "csv",
    "parquet",
    "arrow",
    "wikiextractor",
]


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """Reading text."""

    input_format: InputFormat = setting(
        "auto",
        "how plain text is laid out (a sentence or a paragraph per line, hard-wrapped prose or "
        "articles, a document per line or per file, source code), or which format all files have",
    )
    text_column: str | None = setting(
        None, "the column or key that holds the text in files of records; usually found"
    )
    encoding: str | None = setting(None, "the files' encoding, if it is not recognised")
    replace_bad_bytes: bool = setting(False, "read on past bytes that the encoding does not allow")
    keep_duplicates: bool = setting(False, "keep exact duplicates of earlier documents")
    drop_near_duplicates: bool = setting(
        False, "also drop documents that share most of their five-word runs with an earlier one"
    )
    prepare_workers: int | None = setting(
        None,
        "processes that tokenize; by default one for each core",
        at_least=1,
        at_most=1024,
        resume="free",
        per_node=True,
    )

    def validate(self) -> None:
        super().validate()
        if self.drop_near_duplicates and self.given.get("keep_duplicates"):
            raise UserError("--drop_near_duplicates drops exact ones too; omit --keep_duplicates")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UserError(f"--encoding: {self.encoding!r} is not a text encoding") from None


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(Settings):
    """The corpus and its vocabulary."""

    input_files: tuple[str, ...] = setting(
        (),
        "files, folders or globs of text, documents, code or records, compressed or not, or of "
        "prepared token stores; local, or at s3://, gs://, hf:// or https:// addresses",
        takes_texts=True,
        common=True,
        resume="content",
        inherit="path",
        one_of="training_data",
    )
    exclude: tuple[str, ...] = setting(
        (),
        "globs of files or folders to leave out of --input_files, as in a .gitignore",
        resume="content",
        inherit="never",
    )
    input_weights: tuple[float, ...] | None = setting(
        None,
        "a weight for each of --input_files, in proportion to which it supplies the tokens; by "
        "default an epoch has all the text once",
        at_least=0,
        at_most=1e18,
    )
    data_dir: Path | None = setting(
        None,
        "the token store's folder",
        common=True,
        resume="content",
        inherit="path",
        one_of="training_data",
        per_node=True,
    )
    init_checkpoint: str | None = setting(
        None,
        "a model to continue from, with its tokenizer: a folder or a name on the Hugging Face hub",
        common=True,
        inherit="locked",
    )
    teacher: str | None = setting(
        None,
        "a larger model whose token embeddings, and by default vocabulary, a new model starts "
        "from: a folder or a name on the Hugging Face hub",
        inherit="locked",
    )
    vocab_file: str | None = setting(
        None,
        "a vocab.txt or tokenizer.json, or a model's folder or hub name; without this or a model "
        "to start from, a vocabulary is trained on the corpus",
        aliases=("tokenizer",),
        resume="content",
        inherit="locked",
    )
    vocab_size: int | None = setting(
        None,
        "entries in a trained vocabulary; by default 1,024 to 32,768, by the corpus's size",
        at_least=64,
        at_most=1_000_000,
        inherit="locked",
    )
    tokenizer_type: Literal["wordpiece", "bpe"] | None = setting(
        None,
        "the kind of a trained vocabulary; by default a lossless byte-level BPE for code and for "
        "scripts without spaces, and WordPiece for other text",
        inherit="locked",
    )
    do_lower_case: bool | None = setting(
        None,
        "lower-case the text; by default as the vocabulary needs, and for a trained WordPiece",
        inherit="locked",
    )
    strip_accents: bool | None = setting(
        None,
        "remove accents, vowel signs and tone marks; by default as the vocabulary needs, and a "
        "trained one keeps them, except in the classic recipes",
        inherit="locked",
    )
    add_tokens: str | None = setting(
        None,
        "words to add to the vocabulary: a file with one on each line, or a number, for that many "
        "of the most useful in the corpus",
        resume="content",
        inherit="locked",
    )

    @property
    def takes_teachers_vocabulary(self) -> bool:
        """It holds the words that the corpus is too small to teach."""
        others = self.vocab_file, self.init_checkpoint, self.vocab_size, self.tokenizer_type
        return bool(self.teacher) and not any(others)

    @property
    def useful_words(self) -> int | None:
        """Return `add_tokens` as a number, if it is one."""
        is_number = self.add_tokens and self.add_tokens.removeprefix("-").isdecimal()
        return int(self.add_tokens) if self.add_tokens and is_number else None

    def validate(self) -> None:
        super().validate()
        if self.input_weights and not any(self.input_weights):
            raise UserError("--input_weights: at least one must be above 0")
        is_given = bool(self.vocab_file or self.init_checkpoint)
        if self.useful_words is not None and self.useful_words < 1:
            raise UserError(f"--add_tokens: must be at least 1, not {self.useful_words}")
        if self.useful_words and not (is_given or self.takes_teachers_vocabulary):
            raise UserError(
                "--add_tokens with a number extends the vocabulary of --init_checkpoint or "
                "--vocab_file; for a trained vocabulary, raise --vocab_size"
            )
        if is_given and (self.vocab_size or self.tokenizer_type):
            flag = "--vocab_size" if self.vocab_size else "--tokenizer_type"
            source = "--vocab_file" if self.vocab_file else "--init_checkpoint"
            raise UserError(f"{flag} is for a trained vocabulary, but {source} gives one")
