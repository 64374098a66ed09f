"""What a frame's annotations make certain. Wherever they leave doubt, the answer is None."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from inflection import singularize

from hopmm.media.frame import Frame
from hopmm.readers.findings import geometry
from hopmm.readers.findings.finding import Box, Finding
from hopmm.readers.findings.vocabulary import (
    UNLABELLED,
    Role,
    in_plain_words,
    is_unlabelled,
    noun_of,
    role_of,
)
from hopmm.readers.findings.wording import Narrator, Observation

PLACES = {
    'anywhere': ((0, 1), (0, 1)),
    'left': ((0, 0.45), (0, 0.5)),
    'right': ((0.55, 1), (0.5, 1)),
    'left edge': ((0, 0.17), (0, 0.25)),
    'right edge': ((0.83, 1), (0.75, 1)),
    'center': ((0.42, 0.58), (0.36, 0.64)),
}
"""The stretch of the frame's width that everyone would call so, and the one that someone might."""

_VIEWS = (50, 120)  # degrees; an unknown lens is taken to lie between these
_TINY = 0.001  # of the frame's area
_LARGE = 0.02  # so much of a thing is in a place, wherever the rest of it is
_SLIVER = 0.04  # of the frame's width, for a thing that the frame's side cuts
_IN_PLAIN_SIGHT = 40  # metres; a lidar's box beyond that is often behind trees or walls
_MOSTLY_LABELLED = 0.75  # of a place, for a label map to show that a class is not there
_CLEAR_GROUND = 0.9  # of the ground at a thing's foot
_FOOTING = 0.4  # of a strip around its foot; with less ground there, the foot may be hidden
_HIDDEN = re.compile(
    r'(?i)(is )?(occluded|hidden|difficult|ignore|occlusion (full|heav|larg|most))'
)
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


@dataclass(frozen=True, eq=False)
class Thing:
    """An object or a region in a frame, with what can be asked about it."""

    name: str
    """Its class, in plain words."""
    role: Role
    """Whether it is a road user, a signal, ground and so on."""
    box: Box
    """`(left, top, right, bottom)`, as fractions of the frame."""
    is_tiny: bool
    """Whether it is too small to be seen for certain."""
    is_clear: bool
    """False if it is tiny, hidden, a crowd or a doubtful detection."""
    is_region: bool
    """Whether it is an area of a label map, and so cannot be counted."""
    inside: frozenset[str]
    """The `PLACES` that it is certainly in."""
    touching: frozenset[str]
    """The `PLACES` that it could be said to be in."""
    distance: float | None
    """Its annotated distance in metres."""
    estimate: float | None
    """Its distance as estimated from its size. A wrong lens scales all of a frame's alike."""
    metres: tuple[float, float] | None
    """The least and the most that its distance may be, whichever lens the camera may have."""
    ground: str | None
    """The class that it stands on, if that is certain."""
    attributes: tuple[str, ...]
    """Words such as `parked`."""
    track: int | str | None
    """Its id across frames."""

    @property
    def stands(self) -> bool:
        """Whether it is known to stand on the ground, so that lower in the frame is nearer."""
        return self.role <= Role.OBSTACLE

    def is_nearer_than(self, other: 'Thing') -> bool:
        """Whether it is nearer beyond doubt. False does not say that the other is."""
        if self.distance is not None and other.distance is not None:
            return 1.25 * self.distance + 2 < other.distance  # a vehicle is metres long
        if not self.stands or self.box[3] < other.box[3] + 0.04:
            return False
        if self.estimate and other.estimate:  # roads slope, so their sizes must agree too
            return 1.4 * self.estimate < other.estimate
        return not other.is_clear


@dataclass(frozen=True)
class FrameTruth:
    """A frame's annotations, as a kind of question gets them."""

    things: Sequence[Thing]
    """All that is marked in it, clear or not."""
    camera: str | None
    """The camera's name, if it has one."""
    time: float | None
    """The frame's time in seconds, if it has one."""
    faces_ahead: bool
    """Whether the image's left is the vehicle's."""
    unlabelled: frozenset[str]
    """The `PLACES` of which a label map leaves much unlabelled."""
    _candidates: dict[str, list[Thing]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, frame: Frame, findings: Sequence[Finding], field_of_view: float | None = None
    ) -> 'FrameTruth':
        """Measures a frame's findings. The result keeps no pixels and no masks."""
        named = in_plain_words(findings)
        narrator = Narrator([Observation(frame, named)], 0)
        # A label map's void is between all its objects, and hides none, unlike a DontCare box.
        ignored = [f for f in findings if is_unlabelled(f.label) and not f.is_region]
        hidden, views = _hidden_among(named), [field_of_view] if field_of_view else _VIEWS
        things = [_measure(f, singular(f.label), narrator, views, f in hidden) for f in named]
        things += [_measure(f, UNLABELLED, narrator, views, True) for f in ignored]
        faces_ahead = not narrator.sides_may_mislead
        return cls(things, frame.camera, frame.time, faces_ahead, _unlabelled_places(findings))

    def clear(self, name: str) -> list[Thing]:
        """Returns the things of this class that anyone would see."""
        return [thing for thing in self.candidates(name) if thing.name == name and thing.is_clear]

    def candidates(self, name: str) -> list[Thing]:
        """Returns all that could be of this class: a van for `car`, or an unlabelled region."""
        if name not in self._candidates:
            self._candidates[name] = [x for x in self.things if may_be_called(x.name, name)]
        return self._candidates[name]

    def has(self, name: str, place: str = 'anywhere') -> bool | None:
        """Says whether something of this class is in one of the `PLACES`, or None if in doubt."""
        near = [thing for thing in self.candidates(name) if place in thing.touching]
        if any(x.name == name and x.is_clear and place in x.inside for x in near):
            return True
        return None if near or place in self.unlabelled else False

    def nearest(self, name: str) -> Thing | None:
        """Returns the thing that "the nearest" of this class must mean, if there is one."""
        rivals = self.candidates(name)
        wins = (x for x in self.clear(name) if all(y is x or x.is_nearer_than(y) for y in rivals))
        return next(wins, None)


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


def _measure(
    finding: Finding, name: str, narrator: Narrator, views: Sequence[float], is_hidden: bool
) -> Thing:
    left, _, right, _ = box = geometry.box_of(finding)
    area_in = geometry.area_by_column(finding)
    area = area_in(0, 1)
    inside = (p for p, (sure, _) in PLACES.items() if area_in(*sure) >= min(area / 2, _LARGE))
    is_sliver = right - left < _SLIVER and min(left, 1 - right) < geometry.EDGE
    is_hidden |= is_sliver or any(map(_HIDDEN.match, finding.attributes))
    is_hidden |= (finding.distance or 0) > _IN_PLAIN_SIGHT
    is_clear = area >= _TINY and not (is_hidden or finding.is_crowd or finding.is_uncertain)
    role, estimate = narrator.role_of(finding), narrator.estimate_distance(finding)
    cover = geometry.ground_cover(finding, narrator.grounds if role <= Role.OBSTACLE else ())
    grounds = (
        x for x, share in cover.items() if share > max(_CLEAR_GROUND * cover.total(), _FOOTING)
    )
    return Thing(
        name,
        role,
        box,
        area < _TINY,
        is_clear,
        finding.is_region,
        frozenset(inside),
        frozenset(place for place, (_, maybe) in PLACES.items() if area_in(*maybe) > 0 or not area),
        finding.distance,
        estimate,
        _range_of(finding, estimate, views),
        next(map(singular, grounds), None),
        finding.attributes,
        finding.track,
    )


def _range_of(
    finding: Finding, estimate: float | None, views: Sequence[float]
) -> tuple[float, float] | None:
    if finding.distance is not None:
        return finding.distance, finding.distance
    if estimate is None:
        return None
    metres = [estimate * geometry.lens_factor(view) for view in views]
    _, top, _, bottom = geometry.box_of(finding)
    is_whole = min(top, 1 - bottom) >= geometry.EDGE  # what is cut off would bring it nearer
    return min(metres) if is_whole else 0, max(metres)


def _hidden_among(findings: Sequence[Finding]) -> set[Finding]:
    """Finds the boxes that lie mostly behind nearer ones, since 3D annotations include those."""
    if len(known := [finding for finding in findings if finding.distance is not None]) < 2:
        return set()
    boxes = np.array(list(map(geometry.box_of, known)))
    metres = np.array([finding.distance for finding in known])
    shared = geometry.shared_areas(boxes[:, None], boxes)
    covered = (shared * (metres[:, None] > metres)).sum(1)
    return {known[index] for index in np.flatnonzero(covered > shared.diagonal() / 2)}


def _unlabelled_places(findings: Sequence[Finding]) -> frozenset[str]:
    if not findings or not all(finding.is_region for finding in findings):
        return frozenset()
    areas = [geometry.area_by_column(f) for f in findings if not is_unlabelled(f.label)]
    return frozenset(
        place
        for place, (_, (start, end)) in PLACES.items()
        if sum(area_in(start, end) for area_in in areas) < _MOSTLY_LABELLED * (end - start)
    )
