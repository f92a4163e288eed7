"""Noticing when a vocabulary that strips accents makes different words the same."""

import logging
from collections import Counter, defaultdict

from tokenizers import normalizers

from forerun.data.corpus.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 1 << 20
_WORRYING_MERGED_SHARE = 0.01
# In a script without spaces the "words" are whole phrases, which seldom recur and so seldom merge.
_WORRYING_CHANGED_SHARE = 0.5


class MergedWords:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._words: Counter[str] = Counter()
        self._wanted = _SAMPLE_CHARACTERS if vocabulary.strips_accents else 0

    def count(self, excerpt: str) -> None:
        if self._wanted > 0:
            self._words.update(excerpt.lower().split())
            self._wanted -= len(excerpt)

    def warn_if_many(self) -> None:
        words, total = self._words, self._words.total()
        strip = normalizers.BertNormalizer(
            clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False
        ).normalize_str
        decompose = normalizers.NFD().normalize_str
        groups: defaultdict[str, list[str]] = defaultdict(list)
        changed = 0
        for word in words:
            if not word.isascii():
                groups[bare := strip(word)].append(word)
                changed += words[word] * (bare != decompose(word))
        for bare, group in groups.items():
            if bare.isascii() and bare in words:
                group.append(bare)
            group.sort(key=lambda word: -words[word])
        merging = [group for group in groups.values() if len(group) > 1]
        # The commonest word of a group is not counted, or one "thé" would count every "the".
        merged = sum(words[word] for group in merging for word in group[1:])
        if merged <= _WORRYING_MERGED_SHARE * total and changed <= _WORRYING_CHANGED_SHARE * total:
            return
        worst = max(merging, key=lambda group: words[group[1]], default=None)
        logger.warning(
            "this vocabulary strips accents and other marks. In a sample, that changes %.0f%% of "
            "the words and makes %.0f%% the same as another%s. A vocabulary that is trained with "
            "--strip_accents false keeps them apart",
            100 * changed / total,
            100 * merged / total,
            f", such as {' and '.join(worst[:3])}" if worst else "",
        )
