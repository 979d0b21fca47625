"""What the name of an edge list's column says about it."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

Role = Literal["index", "id", "time", "label", "weight", "quantity", "unknown"]

#: The names of an edge's two ends, the surest first. `i, j, v` has no `u`, so its `v` is a value.
_ENDS = (
    ("source|src|from", "target|tgt|trg|dst|dest|destination|to"),
    ("source|src|from|origin|sender", "target|dst|dest|destination|to|receiver|recipient|sink"),
    ("rows?", "cols?|columns?"),
    ("u", "v"),
    ("i", "j"),
    ("start", "end"),
)
_TWINS = {"1": ["2"], "a": ["b"]} | dict.fromkeys(_ENDS[1][0].split("|"), _ENDS[1][1].split("|"))
_NODE, _NUMBER = "(?:node|vertex)?", "(?:ids?|index|idx|ind|no|number)?"
_WHEN = "time|timestamp|datetime|date|year|month|day|epoch|ts|t|unixts|unixtime"
_ROLES: dict[Role, str] = {
    "index": r"(edge|link|row)? ?(id|index|idx|no|nr|number|key)?|eid|unnamed \d+",
    "weight": "(edge )?(weights?|wgt|wt|w)",
    "time": f"((unix|start|end|first|last|edge|event|date) )?({_WHEN})( stamp| set| step)?"
    "|.* (date|year|timestamp|at)",
    "label": "(.* )?(type|label|class|relation|name|category|kind|colou?r|notes?|comment)s?",
    "id": ".* (id|index|idx)",
    "quantity": "v|data|(.* )?(weights?|values?|vals?|cost|length|dist|distance|score|rating|count|capacity"
    "|strength|similarity|sign|amount|prob|probability|frequency|flow|correlation)",
}


def role_of(name: str) -> Role:
    words = " ".join(_words(name))
    role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, words)), None)
    is_of_a_node = mentions(name, is_source) or mentions(name, is_target)  # as in `source_count`
    return "unknown" if not role or (role == "quantity" and " " in words and is_of_a_node) else role


def pairs_of_ends(names: Sequence[str]) -> Iterator[tuple[list[int], list[int]]]:
    """The places of the columns that may be the sources and the targets, for each way of naming them."""
    keys = ["".join(_words(name)) for name in names]
    for pair in _ENDS:
        sources, targets = ([i for i, key in enumerate(keys) if _is_end(key, end)] for end in pair)
        if sources and targets:
            yield sources, targets


def twin_ends(names: Sequence[str]) -> Iterator[tuple[list[int], list[int]]]:
    """Names that differ in one word: `protein1` and `protein2`, or `from_station` and `to_station`."""
    places = {tuple(_words(name)): place for place, name in enumerate(names)}
    for words, first in places.items():
        for at, word in enumerate(words):
            before, after = words[:at], words[at + 1 :]
            if (before or after) and role_of(" ".join(before + after)) in ("unknown", "id", "index"):
                twins = (places.get((*before, twin, *after)) for twin in _TWINS.get(word, ()))
                yield from (([first], [second]) for second in twins if second is not None)


def mentions(name: str, is_end: Callable[[str], bool]) -> bool:
    return is_end(name) or any(map(is_end, _words(name)))


def is_source(name: str) -> bool:
    return any(_is_end("".join(_words(name)), sources) for sources, _ in _ENDS)


def is_target(name: str) -> bool:
    return any(_is_end("".join(_words(name)), targets) for _, targets in _ENDS)


def _is_end(key: str, choices: str) -> bool:
    return bool(re.fullmatch(f"{_NODE}(?:{choices}){_NODE}{_NUMBER}", key))


def _words(name: str) -> list[str]:
    """Those of `FromNodeId`, `edge_id` or `Weight (kg)`, without the unit."""
    name = re.sub(r"(?<=\w) ?[(\[].*", "", name[:200])
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
