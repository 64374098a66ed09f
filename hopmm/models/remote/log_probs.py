"""Reads the probabilities of a question's choices from the tokens of a server's reply."""

import math
import re
from collections.abc import Sequence

from hopmm.readers.choices import standard_form
from hopmm.structures import TokenLogProb

END_OF_REASONING = '</think>'
_OPENING = re.compile(r'^[\s*"\'`]*(- )?[\s*"\'`]*')  # a bullet, bold type or quotes


def choice_in(text: str, choices: Sequence[str]) -> str | None:
    """Returns the longest choice that a reply starts with, as `No.` for "No, it is dry."."""
    stems = {choice: _plain(standard_form(choice)).removesuffix('.') for choice in choices}
    found = [c for c in choices if re.match(rf'{re.escape(stems[c])}(?!\w|[.,]\d)', _plain(text))]
    return max(found, key=len, default=None)


def choice_probabilities(
    tokens: Sequence[TokenLogProb], choices: Sequence[str]
) -> dict[str, float] | None:
    """Follows the reply until it has settled on a choice, and adds up each step's alternatives.

    An alternative that could begin several choices is shared equally between them, and a choice
    that none begins gets 0. Returns None if none begins any.
    """
    ends = [place + 1 for place, token in enumerate(tokens) if END_OF_REASONING in token.text]
    tokens = tokens[max(ends, default=0) :]
    if not any(token.top for token in tokens):
        return None
    shares, text, log_prob = dict.fromkeys(choices, 0.0), '', 0.0

    def add(beginning: str, log_share: float) -> None:
        begun = _begun_by(beginning, choices) if _plain(beginning) else []
        exact = [choice for choice in begun if _plain(standard_form(choice)) == _plain(beginning)]
        for choice in exact or begun:
            shares[choice] += math.exp(log_share) / len(exact or begun)

    for token in tokens:
        for other, own in token.top:
            if other != token.text:
                add(text + other, log_prob + own)
        text, log_prob = text + token.text, log_prob + token.log_prob
        if len(_begun_by(text, choices)) < 2:
            add(text, log_prob)
            break
    else:
        add(f'{text}\0', log_prob)  # the reply has ended, so it begins no longer choice
    total = sum(shares.values())
    return {choice: share / total for choice, share in shares.items()} if total else None


def _begun_by(text: str, choices: Sequence[str]) -> list[str]:
    begun = [each for each in choices if _plain(standard_form(each)).startswith(_plain(text))]
    return begun or list(filter(None, [choice_in(text, choices)]))


def _plain(text: str) -> str:
    return _OPENING.sub('', text).casefold()
