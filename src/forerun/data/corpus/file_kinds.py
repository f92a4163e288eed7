"""What kind of file a folder holds: a corpus, a document, source code, or no text worth reading."""

import re
from pathlib import Path
from typing import NamedTuple

from forerun.data.corpus.sources import Source
from forerun.files.errors import UserError
from forerun.files.structured import read_json


class SkippedKind(NamedTuple):
    label: str
    cause: str


# The keys are stored in `store.json`.
SKIPPED_KINDS = {
    "image": SkippedKind("images", "is a binary file (an image)"),
    "drawing": SkippedKind("SVG and PostScript", "is a drawing or a page description"),
    "media": SkippedKind("sound, video and fonts", "is a binary file (sound, video or a font)"),
    "archive": SkippedKind("archives and Office documents", "is an archive or an Office document"),
    "compiled": SkippedKind("programs and weights", "is a binary file (a program or weights)"),
    "key": SkippedKind("keys and certificates", "is a key, a certificate or a file of secrets"),
    "lock": SkippedKind("lock files", "is a lock file or a list of dependencies or checksums"),
    "licence": SkippedKind("licences and credits", "is a licence or a list of credits"),
    "generated": SkippedKind("generated code", "is generated or minified code"),
    "vendored": SkippedKind("third-party packages", "belongs to an installed or vendored package"),
    "listing": SkippedKind(
        "logs, listings and numbers",
        "is a log, a listing or numbers, not prose; --input_format reads it all the same",
    ),
    "json": SkippedKind("JSON without text", "is JSON without a text column"),
    "table": SkippedKind("tables without text", "has no text column"),
    "dataset": SkippedKind("dataset metadata and caches", "is a dataset's metadata or cache"),
    "split": SkippedKind("splits other than train", "belongs to a split other than train"),
    "pdf": SkippedKind("PDFs", "is a PDF; `pip install 'forerun[pdf]'` and prepare a new store"),
    "empty": SkippedKind("empty files", "is empty"),
    "binary": SkippedKind("other binary files", "is a binary file, not text"),
    "unreadable": SkippedKind("unreadable files", "cannot be read"),
}


class NoCorpusError(UserError):
    """A file like this is skipped and counted in a folder, and refused where it is named."""

    def __init__(
        self, kind: str, path: Path, cause: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(cause or SKIPPED_KINDS[kind].cause, path, line)
        self.kind = kind
        self.args = kind, path, cause, line  # It crosses to the workers within its block.


def _by_suffix(**suffixes: str) -> dict[str, str]:
    return {f".{suffix}": kind for kind, each in suffixes.items() for suffix in each.split()}


_FORMATS = _by_suffix(
    jsonl="jsonl ndjson",
    json="json ipynb geojson",
    csv="csv tsv",
    parquet="parquet pq",
    arrow="arrow feather",
    html="html htm xhtml",
    pdf="pdf",
    markdown="md markdown mdx mdown mkd rmd qmd",
    rst="rst rest",
    file="adoc asciidoc org pod rdoc tex texi texinfo textile eml",
    code="""
        ada adb asm awk bash bat bazel bzl c cc cfg cjs clj cljs cmake cmd cnf cocci conf cpp csh
        css cu cuh cxx dart diff dockerfile dtd elm erl ex exs f f03 f77 f90 f95 fish fs glsl go
        gradle graphql groovy h hcl hh hpp hrl hs hxx ini ipp j2 java jinja jl js jsx ksh kt kts
        less lisp lua m m4 mak mjs mli mm nim nix pas patch perl php pm properties proto ps1 pxd
        py pyi pyx r rb rkt rs s sass scala scm scss sed sh sol sql svelte swift tcl tf thrift
        toml ts tsx v vb vhd vhdl vim vue xml xsd xsl xslt yaml yml zig zsh
    """,
)
# These suffixes are language codes too, as in `train.pl`, so the content decides.
_CODE_OR_LANGUAGE = {".cs", ".el", ".pl", ".ml", ".mk", ".sv"}
_SKIPPED = _by_suffix(
    image="png jpg jpeg gif bmp ico icns tif tiff webp avif heic psd xcf pbm pgm ppm",
    drawing="svg svgz eps ai xpm xbm fig dia drawio excalidraw",
    media="mp3 wav flac ogg opus m4a mp4 mkv mov avi webm ttf otf woff woff2 eot",
    archive="zip tar tgz 7z rar jar whl deb rpm doc docx xls xlsx ppt pptx odt ods odp epub rtf",
    compiled="pyc pyo o a dll dylib exe class wasm pth ckpt safetensors onnx npy npz pkl h5",
    key="pem key crt cer csr srl der p12 pfx jks keystore ppk gpg kdbx env",
    lock="lock lockb md5 sha1 sha256 sha512",
    generated="map",
)
_SKIPPED_NAMES = {
    "key": r"id_(rsa|dsa|ecdsa|ed25519)\w*(\.pub)?|authorized_keys|known_hosts|credentials",
    "lock": r".*-lock\.(json|ya?ml)|npm-shrinkwrap\.json|go\.sum|(MD5|SHA\d+)SUMS"
    r"|(requirements|constraints)([-_](dev|test|docs?))?\.txt",
    "licence": r"copyright|(UN)?(LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|AUTHORS|CONTRIBUTORS|CREDITS"
    r"|THANKS)([-._].*)?",
    "generated": r".*[.-]min\.(js|css)",
}
_SKIPPED_NAME = re.compile("|".join(f"(?P<{k}>{names})" for k, names in _SKIPPED_NAMES.items()))
_CODE_NAME = re.compile(
    r"((GNU)?[Mm]akefile|Dockerfile|Jenkinsfile|Gemfile|Rakefile|configure)(\..*)?|CMakeLists\.txt"
    r"|MANIFEST\.in|.*\.\w+\.in"
)
_DOCUMENT_NAME = re.compile(
    r"\d*(README|NEWS|TODO|FAQ|INSTALL|BUGS|CHANGES|HISTORY|HACKING|CONTRIBUTING|(?i:changelog))"
    r"([-._].*)?|.*[-._](README|(?i:changelog))(\.txt)?"
)
_VENDORED = {"node_modules", "bower_components", "site-packages", "vendor", "_vendor"}
_DATASET_FILES = ("state.json", "dataset_info.json", "dataset_dict.json")

_SAMPLE_CHARACTERS = 1 << 14
_ARMOUR = re.compile(
    r"\s*(-{4,5} ?BEGIN (?!PGP SIGNED)[A-Z0-9 ]+-{4,5}\s|PuTTY-User-Key-File-|AGE-SECRET-KEY-"
    r"|ssh-(rsa|dss|ed25519) AAAA|Certificate:\n +Data:)"
)
_DRAWING = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!DOCTYPE svg|<svg\b)|%!PS")
_HTML = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", re.IGNORECASE)
_GENERATED = re.compile(r"@generated\b|[Gg]enerated\b.{0,120}DO NOT EDIT")
_CODE_LINE = re.compile(r"[;{}]$|^\s*(#|//|;;|\(\*|let |use |using )|:=", re.MULTILINE)
_PLAIN_WORD = re.compile(r"\W{0,2}[A-Za-z][A-Za-z0-9'-]{0,24}\W{0,3}")
_QUOTED_CODE = re.compile(r"<(pre|code|script)\b.*?(</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_TEMPLATE_TAG = re.compile(
    r"\A\s*(\{[{%#]|<%)|\{%-? *(block|extends|include|for|if)\b|<%[= ]|<\?php\b"
)
_TEST_RESULT = re.compile(r"(X?PASS|X?FAIL|SKIP|UNSUPPORTED|UNTESTED): |(not )?ok \d|Running /")
_COLUMN_GAP = re.compile(r"\S {3,}\S")
_FEWEST_LISTED, _WIDEST_LISTED = 50, 100  # lines, and characters in a line
_LONGEST_MEAN_CODE_LINE = 250
_LARGEST_KEY_FILE = 1 << 19  # characters; a bundle of certificates is about half of that


def format_by_name(source: Source) -> str | None:
    """Return the format that a file's name tells, if it tells one."""
    if known := _FORMATS.get(source.suffix):
        return known
    if _CODE_NAME.fullmatch(source.name):
        return "code"
    return "file" if _DOCUMENT_NAME.fullmatch(source.name) else None


def format_by_content(source: Source, head: str) -> str | None:
    """Return the format that the start of a file tells, where its name told none."""
    if head.lstrip().startswith("<doc id="):
        return "wikiextractor"
    if _HTML.match(head):
        return "html"
    if head.startswith("#!"):
        return "code"
    if source.suffix in _CODE_OR_LANGUAGE:
        sample = head[:_SAMPLE_CHARACTERS]
        return "code" if 10 * len(_CODE_LINE.findall(sample)) > sample.count("\n") else None
    return None


def skipped_by_name(source: Source) -> str | None:
    """Return the kind of a file whose name or place says that it is no corpus."""
    if kind := _SKIPPED.get(source.suffix):
        return kind
    found = _SKIPPED_NAME.fullmatch(source.name)
    if found and not (found.lastgroup == "licence" and format_by_name(source) == "code"):
        return found.lastgroup
    if source.named:
        return None
    if _VENDORED.intersection(source.folders):
        return "vendored"
    if any(name == "__pycache__" or name.endswith(".egg-info") for name in source.folders):
        return "generated"
    return _skipped_in_dataset(source)


def skipped_by_content(head: str, *, is_code: bool) -> str | None:
    """Return the kind of a text file that starts with `head` and is no corpus."""
    sample = head[:_SAMPLE_CHARACTERS]
    if _ARMOUR.match(sample) and len(head) < _LARGEST_KEY_FILE:
        return "key"
    if _DRAWING.match(sample):
        return "drawing"
    is_minified = len(sample) > _LONGEST_MEAN_CODE_LINE * (sample.count("\n") + 4)
    if is_code and (is_minified or _GENERATED.search(sample, 0, 1000)):
        return "generated"
    return None


def is_template(head: str) -> bool:
    """Tell a web application's template, which is code, from a page that only quotes one."""
    return bool(_TEMPLATE_TAG.search(_QUOTED_CODE.sub("<>", head[:_SAMPLE_CHARACTERS])))


def is_listing(source: Source, head: str) -> bool:
    """Tell a log, a table, a list of symbols or a dump of data from prose, by the shape of its
    lines and its share of plain words. A `.txt` file gets the benefit of the doubt."""
    if source.suffix == ".log":
        return True
    sample = head[:_SAMPLE_CHARACTERS]
    lines = list(filter(str.strip, sample.split("\n")))
    listed = sum(
        bool(_TEST_RESULT.match(line) or (len(line) <= _WIDEST_LISTED and _COLUMN_GAP.search(line)))
        for line in lines
    )
    if listed > max(_FEWEST_LISTED, 0.8 * len(lines)):
        return True
    words = sample.split()
    plain = sum(len(word) for word in words if not word.isascii() or _PLAIN_WORD.fullmatch(word))
    return plain < (0.1 if source.suffix == ".txt" else 0.5) * sum(map(len, words))


def _skipped_in_dataset(source: Source) -> str | None:
    """`save_to_disk` lists a dataset's shards in `state.json`, and `map` leaves caches beside
    them. A dataset with several splits has a folder for each."""
    if source.suffix != ".arrow" and source.name not in _DATASET_FILES:
        return None
    folder = source.path.parent
    if source.name == "dataset_dict.json":
        return "dataset"
    if not all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
        return None
    has_train = (folder.parent / "dataset_dict.json").exists() and (
        folder.parent / "train"
    ).exists()
    if source.folders and has_train and folder.name != "train":
        return "split" if source.suffix == ".arrow" else "dataset"
    try:
        listed = read_json(folder / "state.json", limit=1 << 24)["_data_files"]
        shards = [str(each["filename"]) for each in listed]
    except (KeyError, TypeError):
        raise UserError("does not list the dataset's shards", folder / "state.json") from None
    if source.name == "state.json":
        for shard in (folder / name for name in shards):
            if not shard.is_file():
                raise UserError("is missing, but the dataset's state.json lists it", shard)
    return None if source.name in shards else "dataset"
