"""What the labels of the common driving data sets stand for, and how a person would say them."""

import re
from collections.abc import Container, Iterable
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache

from hopmm.readers.findings.finding import Finding

UNLABELLED = 'unlabelled'
"""The name of a region whose objects were not labelled, such as KITTI's `DontCare`."""


class Role(IntEnum):
    """In order of importance."""

    ROAD_USER = 0
    OBSTACLE = 1
    SIGNAL = 2
    UNKNOWN = 3
    ROADSIDE = 4
    STRUCTURE = 5
    GROUND = 6
    BACKGROUND = 7

    @property
    def is_countable(self) -> bool:
        return self <= Role.UNKNOWN


_WORDS = {
    Role.ROAD_USER: (
        'person people pedestrian child adult worker officer rider cyclist bicyclist motorcyclist '
        'bicycle bike motorcycle motorbike motor moped scooter stroller wheelchair vehicle car van '
        'taxi truck lorry bus trailer caravan tractor ambulance train tram '
        'animal dog cat horse cow sheep deer'
    ),
    Role.OBSTACLE: 'obstacle cone trafficcone barrier barricade bollard barrel debris pothole',
    Role.SIGNAL: 'sign signal light trafficlight trafficsign',
    Role.ROADSIDE: 'fence rail guardrail railing wall curb kerb tree vegetation bush hedge plant',
    Role.STRUCTURE: 'pole streetlight building house bridge tunnel',
    Role.GROUND: (
        'road street lane drivable driveable crosswalk crossing pavement sidewalk footpath '
        'shoulder parking lot area surface marking terrain grass ground'
    ),
    Role.BACKGROUND: 'sky background egovehicle',
}
# A word that joins the table above would change what a model of wording 1 is told.
_WORDS_OF_WORDING_2 = {
    Role.ROAD_USER: 'human crowd persongroup cargroup biker suv pickup minivan tricycle forklift '
    'regularvehicle vehiclegroup onrails',
    Role.BACKGROUND: 'ego egocar mycar hood bonnet dashboard carmount',
}
_HEIGHTS = {
    0.7: 'cone trafficcone',
    1.0: 'barrier barricade bollard barrel stroller',
    1.2: 'child bicycle bike',
    1.4: 'motorcycle motorbike motor moped wheelchair',
    1.7: 'person pedestrian human adult worker officer rider cyclist bicyclist motorcyclist biker',
    1.65: 'car taxi regularvehicle',
    1.9: 'suv pickup minivan',
    2.2: 'van',
    2.8: 'truck lorry ambulance tractor caravan',
    3.4: 'bus tram train',
}
"""The usual height of an object's box, in metres. That of a vehicle includes some of its roof."""
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_ALL_ROLES = _ROLES | {
    w: role for role, words in _WORDS_OF_WORDING_2.items() for w in words.split()
}
_METRES = {word: metres for metres, words in _HEIGHTS.items() for word in words.split()}

_WORD = re.compile(r'[A-Z]?[a-z]+|[A-Z]+')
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


@lru_cache(maxsize=4096)
def role_of(label: str, wording: int = 2) -> Role:
    """Classifies a label by its last word, so `bus lane` is ground. Dotted names go end first."""
    roles = _ROLES if wording == 1 else _ALL_ROLES
    return roles.get(noun_of(label, roles), Role.UNKNOWN)


@lru_cache(maxsize=4096)
def usual_height_of(label: str) -> float | None:
    """Returns metres, or None for a class whose objects differ too much, or that is not known."""
    return _METRES.get(noun_of(label))


def noun_of(label: str, known: Container[str] = _ALL_ROLES) -> str:
    for name in reversed(label.split('.')):
        words = [word.lower() for word in _WORD.findall(name)] or ['']
        for form in (''.join(words), words[-1], words[-1].removesuffix('s')):
            if form in known:
                return form
    return ''


def in_plain_words(findings: Iterable[Finding]) -> list[Finding]:
    """Also leaves out the findings that only mark a part of the frame as not labelled."""
    return [f for f in map(_reword, findings) if not is_unlabelled(f.label)]


def is_unlabelled(label: str) -> bool:
    return bool(_UNLABELLED.fullmatch(plain_name(label)))


@lru_cache(maxsize=4096)
def plain_name(label: str) -> str:
    """Turns a data set's class name into the words that a person would say.

    Examples:
        >>> from hopmm.readers.findings.vocabulary import plain_name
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
