"""The text of web pages and PDFs."""

import re
from collections.abc import Iterable
from pathlib import Path

from forerun.data.corpus.file_kinds import NoCorpusError
from forerun.files.compression import open_decompressed

MAX_HTML_CHARACTERS = 1 << 25
MAX_PDF_BYTES = 1 << 28
MAX_PDF_CHARACTERS = 1 << 26
# The extractor knows navigation, footers and sidebars. These are what manuals add to them.
_NOT_MAIN_TEXT = [
    "a.headerlink",
    "a.mark",
    "button",
    "div.header",
    "div.nav-panel",
    "div.navheader",
    "div.navfooter",
    "div.related",
    "div.sphinxsidebar",
    "div.toc",
    "#toc",
]
_HYPHEN_AT_LINE_END = re.compile("[\x02\ufffe]")  # as PDFium marks one


def html_text(chunks: Iterable[str], path: Path) -> str:
    """Return a page's main text, without its markup, scripts, menus and footers."""
    from resiliparse.extract.html2text import extract_plain_text

    page = _joined(chunks, MAX_HTML_CHARACTERS, path)
    text = extract_plain_text(
        page, main_content=True, alt_texts=False, list_bullets=False, skip_elements=_NOT_MAIN_TEXT
    )
    return str(text)


def pdf_text(path: Path) -> str:
    try:
        import pypdfium2
    except ImportError:
        raise NoCorpusError("pdf", path) from None

    with open_decompressed(path) as (stream, _):
        data = stream.read(MAX_PDF_BYTES + 1)
    if len(data) > MAX_PDF_BYTES:
        cause = f"is larger than the limit of {MAX_PDF_BYTES:,} bytes"
        raise NoCorpusError("unreadable", path, cause)
    try:
        with pypdfium2.PdfDocument(data) as document:
            pages = (page.get_textpage().get_text_range() + "\n" for page in document)
            text = _joined(pages, MAX_PDF_CHARACTERS, path)
    except pypdfium2.PdfiumError as error:
        raise NoCorpusError("unreadable", path, f"is not a readable PDF ({error})") from None
    if not text.strip():
        raise NoCorpusError("unreadable", path, "is a PDF without text; a scan needs OCR first")
    return _HYPHEN_AT_LINE_END.sub("", text).replace("\r\n", "\n")


def _joined(parts: Iterable[str], limit: int, path: Path) -> str:
    kept, length = [], 0
    for part in parts:
        if (length := length + len(part)) > limit:
            cause = f"is larger than the limit of {limit:,} characters"
            raise NoCorpusError("unreadable", path, cause)
        kept.append(part)
    return "".join(kept)
