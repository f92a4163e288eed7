"""What the words of a column's name say about it, by the habits of public and company logs."""

import re
from collections.abc import Sequence
from typing import Literal

Words = Sequence[str]


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


LABELS = (
    *("label", "click", "clicked", "is_click", "is_clicked", "target", "y"),
    *("clk", "is_clk", "isclick", "has_clicked", "labels"),
)
"""The usual names of a label, the likeliest first."""

_OUTCOMES = _listed(
    "label target click clicked clk nonclk noclk conversion conversions convert converted cvr cv "
    "purchase purchased buy bought order ordered sale cart addtocart checkout pay install "
    "installed attributed attribution download downloaded signup subscribe subscribed trade like "
    "liked follow followed share shared forward comment favorite favourite fav collect finish "
    "finished hate dislike skip skipped engaged response visit outcome reward"
)
_MEASURED_OUTCOMES = re.compile(
    r"(overall )?(rating|stars)|overall|revenue|reward|sales? amount.*|(watch|play|dwell|stay) "
    r"(time|ratio|duration|seconds).*|(\w+ )?stay time|dwell|long view|(conversion|attributed) .*"
    r"|time delay for conversion|(watch|dwell) (ms|secs?|minutes)"
)
_RATINGS = _listed("rating ratings stars overall")
_PAST = _listed(
    "prev previous prior past last hist history historical ever before recent user item author avg "
    "mean total num count cnt days"
)
_ENTITIES = _listed(
    "user customer member visitor client device item product movie song video article news ad "
    "adgroup campaign creative advertiser publisher merchant seller shop store author artist "
    "brand site domain app ip sku uid iid"
)
_CODES = _ENTITIES | _listed(
    "categorical category categories cat cate sparse token code type kind class group level tier "
    "segment seg cluster bucket bin status state mode source channel medium platform os browser "
    "model version carrier network language lang locale currency country region province city "
    "area district zone zip zipcode postcode postal geo gender sex occupation education job race "
    "genre tag topic pos position slot placement page tab scene scenario format hash key index idx "
    "year month day weekday dow dayofweek week hour daytime season quarter exchange"
)
_QUANTITIES = _listed(
    "numerical numeric dense float continuous price cost bid amount revenue spend income salary "
    "balance budget discount age tenure duration length len size width height weight depth "
    "distance score rate ratio pct percent ctr prob probability frequency freq popularity "
    "quantity qty volume views clicks impressions visits purchases orders likes followers fans "
    "items pages seconds secs ms minutes hours days weeks months years time recency value"
)
_AGGREGATES = _listed("num n nb count cnt total sum avg mean median min max std since")
_NOT_IDS = _listed(
    "bid bids kids paid unpaid prepaid postpaid valid invalid grid android hybrid rapid mid"
)
_PREPOSITIONS = _listed("of on per in at to by for from")
_ROW_WORDS = _listed(
    "row record sample instance example line impression imp request req event log click bid "
    "auction transaction interaction review trace unique"
)
_ID_WORDS = _listed("id uuid guid index idx no number key token")
_TIMES = _listed("time timestamp datetime date ts dt hour day at unixtime epoch stamp eventtime")
_EVENT_TIMES = _TIMES | _listed(
    "event click impression request log action view review unix utc local ms s sec created float"
)
_OTHER_TIMES = _listed(
    "birth dob born release released signup sign registration register registered join joined "
    "expire expiry expiration launch publish published upload first last prev previous since end "
    "account user item updated modified"
)
_LISTS = _listed(
    "seq sequence hist history recent viewed clicked watched behaviors behaviours list ids tags "
    "genres keywords categories topics interests items"
)
_USERS = _listed("user userid uid customer customerid member visitor visitorid reviewer client")


def words_of(name: str) -> list[str]:
    """Split `userId`, `user_id` and `USER-ID` alike. Digits are words of their own."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def is_id(words: Words) -> bool:
    last = next((word for word in reversed(words) if not word.isdigit()), "")
    if last in _NOT_IDS or _AGGREGATES.intersection(words[:1]):
        return False
    return last.endswith(("id", "ids")) or words[:1] == ["id"]


def kind_of(words: Words) -> Literal["dense", "categorical"] | None:
    """The last known word decides, as in `user_age` and `age_level`, or the last before a
    preposition, as in `price_per_item`."""
    if is_id(words):
        return "categorical"
    if len(words) == 2 and words[0] in ("c", "i") and words[1].isdigit():  # Criteo's and Avazu's
        return "categorical" if words[0] == "c" else "dense"
    if _AGGREGATES.intersection(words):
        return "dense"
    end = next((at for at, word in enumerate(words) if word in _PREPOSITIONS), 0)
    if words[:2] != ["time", "of"] and (kind := _kind_by_last_word(words[:end])):
        return kind
    return _kind_by_last_word(words)


def _kind_by_last_word(words: Words) -> Literal["dense", "categorical"] | None:
    for at, word in reversed(list(enumerate(words))):
        rest = {each for each in words[at + 1 :] if not each.isdigit()}
        if word in _ENTITIES and not rest <= _ID_WORDS | {"name"}:
            return None  # `item_stock` says whose the value is, and not what it is.
        if word in _CODES or word in _QUANTITIES:
            return "categorical" if word in _CODES else "dense"
    return None


def is_entity(words: Words) -> bool:
    return any(word.removesuffix("id") in _ENTITIES or word in _ENTITIES for word in words)


def is_row_id(words: Words) -> bool:
    return all(word in _ID_WORDS or word.removesuffix("id") in _ROW_WORDS for word in words) and (
        is_id(words) or bool(_ID_WORDS.intersection(words))
    )


def is_user(words: Words) -> bool:
    return bool(words) and words[0] in _USERS and set(words[1:]) <= _ID_WORDS


def is_sample_weight(words: Words) -> bool:
    return len(words) == 2 and words[0] in _ROW_WORDS | {"importance"} and words[1] == "weight"


def is_binary_outcome(words: Words) -> bool:
    return bool(_OUTCOMES.intersection(words)) and not _PAST.intersection(words)


def is_measured_outcome(words: Words) -> bool:
    phrase = " ".join(word for word in words if word != "float")
    return bool(_MEASURED_OUTCOMES.fullmatch(phrase)) and not _PAST.intersection(words)


def is_rating(words: Words) -> bool:
    return bool(_RATINGS.intersection(words)) and set(words) <= _RATINGS | {"float", "user"}


def is_time(words: Words) -> bool:
    return bool(_TIMES.intersection(words)) and not is_id(words)


def is_event_time(words: Words) -> bool:
    return is_time(words) and set(words) <= _EVENT_TIMES


def is_date(words: Words) -> bool:
    """An `hour` or a `day` alone is as often a category as it is the row's time."""
    return is_event_time(words) and not {"time", "timestamp", "datetime", "date"}.isdisjoint(words)


def is_other_time(words: Words) -> bool:
    """Tell a time that belongs to the user or the item, and so does not order the rows."""
    return bool(_OTHER_TIMES.intersection(words))


def is_timestamp(words: Words) -> bool:
    return "".join(words).removesuffix("float") in ("timestamp", "ts")


def is_vector(words: Words) -> bool:
    return bool({"vec", "vector", "emb", "embed", "embedding", "dense"}.intersection(words))


def is_sequence(words: Words) -> bool:
    return bool(_LISTS.intersection(words)) and kind_of(words[-1:]) != "dense"
