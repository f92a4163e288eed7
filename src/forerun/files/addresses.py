"""Telling a remote address from a path, and showing one without its credentials."""

import re

_SCHEME = re.compile(r"\w\w+://")
_USER = re.compile(r"(?<=://)[^/?]*@")
_KEY_WITH_SLASH = re.compile(r"(?<=://)[^/:]*:.*@")


def is_address(text: str) -> bool:
    return _SCHEME.match(text) is not None


def redacted(text: str) -> str:
    """Hide the user and password of an address, and its query, where a signature would be."""
    if not is_address(text) or text.lower().startswith("hf://"):  # There, @ names a revision.
        return text
    if text.lower().startswith(("s3://", "gs://")):  # There, ? is a glob's.
        text = _KEY_WITH_SLASH.sub("***@", text, count=1)
        return re.sub(r"\?[^/]*=.*", "?***", _USER.sub("***@", text, count=1))
    return re.sub(r"[?#].*", "?***", _USER.sub("***@", text, count=1), flags=re.DOTALL)


def split_list(text: str) -> list[str]:
    """Split at commas, except those within a web address's query."""
    items: list[str] = []
    for part in text.split(","):
        if items and re.match(r"(?i)\s*https?://.*\?", items[-1]) and not is_address(part.strip()):
            items[-1] += f",{part}"
        else:
            items.append(part)
    return items
