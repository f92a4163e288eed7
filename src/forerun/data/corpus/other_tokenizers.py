"""The tokenizers of the families that run as transformers' own modules, built by transformers.

What comes of it is a plain `tokenizer.json`, so only this first reading needs the extra.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from forerun.files.errors import UserError
from forerun.files.extras import import_extra

SENTENCEPIECE_SUFFIX = ".model"
MAX_SENTENCEPIECE_BYTES = 1 << 27


def tokenizer_of_model(folder: Path, vocabulary_file: Path) -> Tokenizer:
    """Build the tokenizer whose files are in `folder`. Code that they name is never run."""
    return _built("AutoTokenizer", folder, vocabulary_file)


def albert_tokenizer(path: Path, lower_case: bool | None, strip_accents: bool | None) -> Tokenizer:
    """Read a SentencePiece model as ALBERT does, which by default lower-cases and strips."""
    options = {"do_lower_case": lower_case is not False, "keep_accents": strip_accents is False}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder, "spiece.model"))
        return _built("AlbertTokenizer", Path(folder), path, **options)


def _check_sentencepiece(path: Path) -> None:
    """transformers would take a damaged file for one of another format, and ask for its library."""
    library = import_extra("sentencepiece", "transformers", "a SentencePiece model", path)
    if path.stat().st_size > MAX_SENTENCEPIECE_BYTES:
        raise UserError(f"is larger than the limit of {MAX_SENTENCEPIECE_BYTES:,} bytes", path)
    try:
        library.SentencePieceProcessor().LoadFromSerializedProto(path.read_bytes())
    except (RuntimeError, OSError, ValueError):
        raise UserError("is not a SentencePiece model", path) from None


def _built(class_name: str, folder: Path, source: Path, **options: Any) -> Tokenizer:
    library = import_extra("transformers", "transformers", "this tokenizer", source)
    if source.suffix == SENTENCEPIECE_SUFFIX:
        _check_sentencepiece(source)
    try:
        built = getattr(library, class_name).from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **options
        )
        tokenizer = Tokenizer.from_str(built.backend_tokenizer.to_str())
    except Exception as error:  # transformers refuses a folder with errors of any type.
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"transformers makes no fast tokenizer of it ({reason})", source) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
