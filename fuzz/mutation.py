"""Most changes of single bytes make a file that is no text, so words and lines are changed too."""

import random
import re

import atheris

_WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+|.', re.DOTALL)
_AWKWARD = [
    *b"0 -1 0.5 1e999 1e-320 NaN 4294967296 99999999999999999999 null true auto".split(),
    *b'"" "x" [] {} [[]] [null] {"a":1} "\\ud800" "\\u0000" ~x !!int !!set &a *a << ?'.split(),
    *(bytes([mark]) for mark in b"\"',;:|#\t\n \0"),
    *(each.encode() for each in ("", "²", "٣", "\xa0", "\x85", "\u2028", "\ufeff", "İ")),
    b"9" * 400,
    b"9" * 5000,
]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    if len(data) < 2 or rng.random() < 0.3:
        return atheris.Mutate(data, max_size)
    target, body = data[:1], data[1:]
    parts = _WORD.findall(body) if rng.random() < 0.8 else body.splitlines(keepends=True)
    words = [place for place, part in enumerate(parts) if len(part) > 1 or part.isalnum()]
    place = rng.choice(words) if words and rng.random() < 0.7 else rng.randrange(len(parts))
    new = rng.choice(_AWKWARD if rng.random() < 0.7 else parts)
    parts[place : place + rng.choice([0, 1, 1, 1, 3])] = [new]
    return (target + b"".join(parts))[:max_size]
