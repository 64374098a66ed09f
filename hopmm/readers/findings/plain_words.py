"""Turns the labels and attributes of data sets and tools into words that a person would say."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from hopmm.readers.findings.finding import Finding
from hopmm.readers.findings.vocabulary import Role, role_of

UNLABELLED = 'unlabelled'
"""The name of a region whose objects were not labelled, such as KITTI's `DontCare`."""

_LEVELS = re.compile(r'(?<=[^\W\d])(?:\.|--)(?=[^\W\d])')  # as nuScenes and Mapillary join them
_BETWEEN_WORDS = re.compile(r'(?<=[a-z]{2})(?=[A-Z])|(?<=[a-zA-Z]{2})-(?=[a-zA-Z]{2})|_')
_EMPTY_LEVEL = re.compile(r'adult|individual|general|other|rigid|front|void|(\w+ )?object|g\d+')
_KINDS_OF_SIGN = ('regulatory', 'warning', 'information', 'complementary')
# What follows a name and qualifies it: anything after a signal, or else a colour or a posture.
_NAME_AND_QUALIFIER = re.compile(
    r'(traffic (?:light|sign)|.+?(?=[ -](?:red|yellow|amber|green|off|sitting|standing)\b))[ -](.+)'
)
_UNLABELLED = re.compile(
    r'(?i)void|ignored?( regions?)?|unlabell?ed|dont ?care|out of roi|rectification border'
)
_CROWD_LABEL = re.compile(r'(?i)(crowd|group)s?( of .+)?$')
_CROWD_FLAG = re.compile(r'(?i)(is ?)?crowd( 1(\.0)?)?')
_BOOKKEEPING = re.compile(
    r'(?i)\b((uu|gu|track)?ids?|token|index|timestamp|key ?frame|z order|score|annotator)\b'
    r'|^(source|created|updated) |^(instance|track|frame|group|object) \d|[0-9a-f]{8}'
)
_DENIED = re.compile(r'(?i).* (false|none|nan|n/?a|unknown|undefined|0(\.0)?)')


def in_plain_words(findings: Iterable[Finding]) -> list[Finding]:
    """Also leaves out the findings that only mark a part of the frame as not labelled."""
    return [f for f in map(_reword, findings) if not is_unlabelled(f.label)]


def is_unlabelled(label: str) -> bool:
    return bool(_UNLABELLED.fullmatch(plain_name(label)))


@lru_cache(maxsize=4096)
def plain_name(label: str) -> str:
    """Turns a data set's class name into the words that a person would say.

    Examples:
        >>> from hopmm.readers.findings.plain_words import plain_name
        >>> list(map(plain_name, ['trafficLight-Red', 'human.pedestrian.adult', 'vehicle.ego']))
        ['red traffic light', 'pedestrian', 'ego vehicle']
    """
    levels = list(map(_spaced, _LEVELS.split(label)))
    levels = [level for level in levels if not _EMPTY_LEVEL.fullmatch(level)] or levels[-1:]
    if levels[0] in _KINDS_OF_SIGN and levels[1:]:
        levels[0] = 'sign'
    roles = list(map(role_of, levels))
    known = [n for n, role in enumerate(roles) if role != Role.UNKNOWN and levels[n] != 'ego']
    # Below a signal or a marking, `pedestrians` or `bicycle` says whom it is for.
    general = [n for n in known if roles[n] in (Role.SIGNAL, Role.GROUND)]
    head = (general or known[::-1] or [0])[0]
    name = ' '.join([*levels[head + 1 :], levels[head]] if known else levels)
    name = name.removeprefix('type ').replace('trafficcone', 'traffic cone')  # Waymo's, nuScenes'
    if (parts := _NAME_AND_QUALIFIER.fullmatch(name)) and role_of(parts[1]) != Role.UNKNOWN:
        return f'{parts[2]} {parts[1]}'
    return name


def _spaced(name: str) -> str:
    """Writes `trafficLight` or `TRAFFIC-LIGHT` as `traffic light`. `SUV` and `e-bike` stay."""
    name = ' '.join(_BETWEEN_WORDS.sub(' ', name).split()) or name
    if name.isupper() and (len(name) > 3 or name in ('CAR', 'BUS', 'VAN', 'DOG')):
        return name.lower()
    return re.sub(r'\b[A-Z][a-z]+\b', lambda word: word[0].lower(), name)


def _reword(finding: Finding) -> Finding:
    source = finding.source_label and plain_name(finding.source_label)
    label = finding.label if source else plain_name(finding.label)  # the user's own word stays
    words = [re.sub(r'(?i) (true|yes)$', '', _spaced(word)) for word in finding.attributes]
    words = [re.sub(r'^(vehicle|pedestrian|cycle)\.', '', word) for word in words]  # nuScenes'
    words = [word for word in words if not (_BOOKKEEPING.search(word) or _DENIED.fullmatch(word))]
    is_marked = any([_CROWD_LABEL.search(source or label), *map(_CROWD_FLAG.fullmatch, words)])
    return replace(
        finding,
        label=label,
        source_label=source,
        attributes=tuple(word for word in words if not _CROWD_FLAG.fullmatch(word)),
        is_crowd=finding.is_crowd or is_marked,
    )
