"""What a label stands for, by the words of the common driving data sets."""

import re
from collections.abc import Container
from enum import IntEnum
from functools import lru_cache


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
