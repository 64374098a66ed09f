"""Which classes can be asked about, and which can be mistaken for each other."""

import re
from functools import lru_cache

from inflection import singularize

from hopmm.readers.findings.plain_words import UNLABELLED
from hopmm.readers.findings.vocabulary import Role, noun_of, role_of

_ON_FOOT = 'pedestrian person human child adult worker officer'
_BICYCLES = 'cyclist bicyclist rider biker bicycle bike'
_MOTORCYCLES = 'motorcyclist rider biker motorcycle motorbike motor moped scooter bike'
_CARS = 'car van suv pickup minivan taxi regularvehicle cargroup'
_TRUCKS = 'truck lorry van pickup trailer tractor caravan ambulance'
_MOTORISED = {*_CARS.split(), *_TRUCKS.split(), 'bus'}
_ALIKE = [
    set(words.split())
    for words in (
        *(f'{_ON_FOOT} people crowd persongroup', _BICYCLES, _MOTORCYCLES, _CARS, _TRUCKS),
        *('tram train onrails', 'tree vegetation bush hedge plant', 'pavement sidewalk footpath'),
        'fence rail guardrail railing barrier barricade',
    )
]
_VEHICLES = ('vehicle', 'sedan', 'saloon', 'hatchback', 'jeep', 'coupe', 'minibus', 'coach')
_GENERAL = {
    'animal': {'dog', 'cat', 'horse', 'cow', 'sheep', 'deer'},
    'obstacle': {'cone', 'trafficcone', 'barrier', 'barricade', 'bollard', 'barrel', 'debris'},
    'traffic sign': {'sign'},
    'person': {*_ON_FOOT.split(), 'cyclist', 'bicyclist', 'motorcyclist', 'rider', 'biker'},
    'vehicle': {*f'{_BICYCLES} {_MOTORCYCLES} {_CARS} {_TRUCKS} bus tram train vehicle'.split()},
}
_ANYTHING = re.compile(rf'{UNLABELLED}|misc|others?|unknown|objects?|dynamic|static|class \d+|\d+')


@lru_cache(maxsize=4096)
def singular(name: str) -> str:
    """Turns `cars` into `car`. Only known nouns change, so that `Autobus` or `lens` stays."""
    return singularize(name) if role_of(singularize(name)) != Role.UNKNOWN else name


def is_askable(name: str) -> bool:
    is_vague = _ANYTHING.fullmatch(name) or name.startswith('other ')
    return not is_vague and role_of(name) != Role.BACKGROUND


@lru_cache(maxsize=2**16)
def may_be_called(label: str, name: str) -> bool:
    """Whether someone could give `name` to a thing that is annotated as `label`."""
    if _ANYTHING.fullmatch(label):
        return role_of(name).is_countable
    words, asked = set(label.split()), set(name.split())
    noun, asked_noun = noun_of(label), noun_of(name)
    if words <= asked or asked <= words:  # a red light is a light
        return True
    if label.endswith(_VEHICLES) and (name == 'vehicle' or asked_noun in _MOTORISED):
        return True  # a construction vehicle may be a truck, and a sedan is a car
    if noun == asked_noun:  # but it is no green light
        return 'other' in words
    return (
        noun in _GENERAL.get(name, ())
        or asked_noun in _GENERAL.get(label.removeprefix('other '), ())
        or any({noun, asked_noun} <= group for group in _ALIKE)
    )
