"""Find entries by operation, by words, or by the text of PyTorch's error."""

import re
from collections.abc import Callable

from nanlab.course.atlas.catalogue import Entry, entries
from nanlab.course.atlas.listing import Matches

_ERROR = re.compile(r"Function\W+(\w+Backward\d*)\W+returned nan", re.IGNORECASE)
_NODE = re.compile(r"\b([a-z]\w*?)Backward\d*\b", re.IGNORECASE)
# Words that people type around what they look for, and that say nothing about which entry it is.
_FILLER = (
    "a an and at by during f for from function functional get gives i in is it linalg my nan nans nn of on or returns "
    "special the to torch using when why with"
)


def search(query: str) -> Matches:
    """Return the entries that match an operation's name, some words or a pasted error, the best first.

    >>> search("ctc")[0].name
    'ctc_input_too_short'
    >>> search("RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.")[0].name
    'sqrt_eps_outside'
    """
    if not isinstance(query, str):
        raise TypeError(f"search takes text, such as 'sqrt' or str(error), not a {type(query).__name__}.")
    # A pasted traceback can name other nodes, so the error's own sentence comes first.
    if node := _NODE.search(error[1] if (error := _ERROR.search(query)) else query):
        return _ranked(lambda entry: _node_score(entry, node[1].lower()))
    words = [word for word in _words(query) if word not in _FILLER.split()]
    if not words and not query.strip():
        return Matches(entries())
    return _ranked(lambda entry: _word_score(entry, words or _words(query)))


def _ranked(score: Callable[[Entry], int]) -> Matches:
    return Matches(sorted(filter(score, entries()), key=score, reverse=True))


def _node_score(entry: Entry, stem: str) -> int:
    """Compare without the suffix, whose number differs between an operation's overloads and between versions."""
    raised, guilty = (name.partition("Backward")[0].lower() == stem for name in (entry.anomaly, entry.node))
    blamed = stem.removeprefix("linalg") == entry.ops[0].replace("_", "")
    return 4 * raised + 2 * guilty + blamed or any(stem == op.replace("_", "").lower() for op in entry.ops)


def _word_score(entry: Entry, words: list[str]) -> int:
    """Every word must begin one of the entry's. A whole word counts more, and so does a more telling field."""
    fields = {
        8: entry.ops[0],
        4: " ".join((*entry.ops, entry.title)),
        2: " ".join((entry.name, entry.keywords, entry.mechanism.title)),
        1: " ".join((entry.cause, entry.fix, entry.node, entry.anomaly)),
    }
    known = [(weight, each) for weight, text in fields.items() for each in _words(text)]
    scores = [
        max((weight * (9 if each == word else 1) for weight, each in known if each.startswith(word)), default=0)
        for word in words
    ]
    return sum(scores) + (words == _words(entry.ops[0])) if all(scores) else 0


def _words(text: str) -> list[str]:
    """Split into lower-case words, without a plural's s."""
    words = re.findall(r"[^\W_]+", text.lower())
    return [word if word in _FILLER.split() else re.sub(r"(?<=\w\w[^s])s$", "", word) for word in words]
