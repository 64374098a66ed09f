"""Turns the labels and attributes of data sets and tools into words that a person would say."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from hopmm.findings.finding import Finding
from hopmm.findings.vocabulary import Role, role_of

_LEVELS = re.compile(r'(?<=[^\W\d])(?:\.|--)(?=[^\W\d])')  # as nuScenes and Mapillary join them
_BETWEEN_WORDS = re.compile(r'(?<=[a-z]{2})(?=[A-Z])|(?<=[a-zA-Z]{2})-(?=[a-zA-Z]{2})|_')
_EMPTY_LEVELS = ('adult', 'individual', 'general', 'other', 'rigid', 'front')
_STATES = re.compile(r'(.+?)[ -]((?:red|yellow|amber|green|off|sitting|standing|lying)(?:[ -].*)?)')
_UNLABELLED = re.compile(r'(?i)void|ignored?( regions?)?|unlabell?ed|dont ?care')
_CROWD = re.compile(r'(?i)\b(is ?)?crowd\b|group$')
_BOOKKEEPING = re.compile(
    r'(?i)\b((uu|gu|track)?ids?|token|index|timestamp|key ?frame|z order|source|score|annotator)\b'
    r'|[0-9a-f]{8}'
)
_DENIED = re.compile(
    r'(?i).* (false|no|none|n/?a|unknown|undefined)|(occluded|truncated|.*crowd) 0'
)


def in_plain_words(findings: Iterable[Finding]) -> list[Finding]:
    """Also leaves out the findings that only mark a part of the frame as not labelled."""
    return [f for f in map(_reword, findings) if not _UNLABELLED.fullmatch(f.label)]


@lru_cache(maxsize=4096)
def plain_name(label: str) -> str:
    """Turns a data set's class name into the words that a person would say.

    Examples:
        >>> from hopmm.findings.plain_words import plain_name
        >>> list(map(plain_name, ['trafficLight-Red', 'human.pedestrian.adult', 'vehicle.ego']))
        ['red traffic light', 'pedestrian', 'ego vehicle']
    """
    levels = list(map(_spaced, _LEVELS.split(label)))
    levels = [level for level in levels if level not in _EMPTY_LEVELS] or levels
    roles = list(map(role_of, levels))
    known = [n for n, role in enumerate(roles) if role != Role.UNKNOWN and levels[n] != 'ego']
    # Below a signal or a marking, `pedestrians` or `bicycle` says whom it is for.
    general = [n for n in known if roles[n] in (Role.SIGNAL, Role.GROUND)]
    head = (general or known[::-1] or [len(levels) - 1])[0]
    name = ' '.join([*levels[head + 1 :], levels[head]])
    name = name.removeprefix('type ').replace('trafficcone', 'traffic cone')  # Waymo's, nuScenes'
    if (state := _STATES.fullmatch(name)) and role_of(state[1]) != Role.UNKNOWN:
        return f'{state[2]} {state[1]}'
    return name


def _spaced(name: str) -> str:
    """Writes `trafficLight` or `traffic-light` as `traffic light`. `SUV` and `e-bike` stay."""
    name = ' '.join(_BETWEEN_WORDS.sub(' ', name).split()) or name
    return re.sub(r'\b([A-Z][a-z]+|[A-Z]{4,}|CAR|BUS|VAN)\b', lambda word: word[0].lower(), name)


def _reword(finding: Finding) -> Finding:
    source = finding.source_label and plain_name(finding.source_label)
    label = finding.label if source else plain_name(finding.label)  # the user's own word stays
    words = [re.sub(r'(?i) (true|yes)$', '', _spaced(word)) for word in finding.attributes]
    words = [word for word in words if not (_BOOKKEEPING.search(word) or _DENIED.fullmatch(word))]
    return replace(
        finding,
        label=label,
        source_label=source,
        attributes=tuple(word for word in words if not _CROWD.search(word)),
        is_crowd=finding.is_crowd or any(map(_CROWD.search, [source or label, *words])),
    )
