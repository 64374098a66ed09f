"""Classifies labels by their role in driving, using the words of the common driving data sets."""

import re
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
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}


@lru_cache(maxsize=4096)
def role_of(label: str) -> Role:
    """Classifies a label by its last word, so `bus lane` is ground. Dotted names go end first."""
    for name in reversed(label.split('.')):
        words = [word.lower() for word in re.findall(r'[A-Z]?[a-z]+|[A-Z]+', name)] or ['']
        for form in (''.join(words), words[-1], words[-1].removesuffix('s')):
            if form in _ROLES:
                return _ROLES[form]
    return Role.UNKNOWN
