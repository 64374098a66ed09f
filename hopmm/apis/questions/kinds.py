"""The built-in kinds of question. Each one's name is its questions' `tag`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations

from hopmm.apis.questions import wordings
from hopmm.apis.questions.facts import Fact, Name, in_every_frame
from hopmm.apis.questions.truth import FrameTruth, Thing
from hopmm.readers.findings.geometry import is_cut
from hopmm.readers.findings.vocabulary import Role, noun_of, role_of
from hopmm.registry import QUESTIONS

_CLOSE, _FAR = 12, 18  # metres; people differ about what lies between
_RANGES = {'Under 10 m.': (0, 8), '10 to 25 m.': (12, 22), 'Over 25 m.': (28, 1e9)}
_NUMBERS = ('two', 'three', 'four', 'five', 'six')
_EXCLUSIVE = [
    {'moving', 'parked', 'stopped'},
    {'moving', 'standing', 'sitting or lying'},
    {'with rider', 'without rider'},
    {'red', 'yellow', 'green', 'blue', 'white', 'black', 'grey', 'gray', 'silver', 'orange'},
]
_PROPERTIES = ('colour', 'color', 'type', 'state', 'status', 'pose', 'action', 'shape', 'direction')


@QUESTIONS.register_module()
@in_every_frame
def presence(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    yield from _is_there(frame, classes, 'anywhere', 'left', 'right')


@QUESTIONS.register_module()
@in_every_frame
def place(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    yield from _is_there(frame, classes, 'left edge', 'center', 'right edge')
    for name in classes:
        if {left := frame.has(name, 'left'), frame.has(name, 'right')} == {True, False}:
            yield Fact(wordings.SIDE, 'Left.' if left else 'Right.', (name,))


@QUESTIONS.register_module()
@in_every_frame
def count(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    for name in classes:
        things = frame.candidates(name)
        is_certain = things == frame.clear(name) and frame.has(name) is not None
        is_countable = role_of(name).is_countable and not any(x.is_region for x in things)
        if is_certain and is_countable and len(things) < 10:
            yield Fact(wordings.COUNT, f'{len(things)}.', (name,))


@QUESTIONS.register_module()
@in_every_frame
def nearer(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    for near, far in permutations(filter(frame.clear, classes), 2):
        rivals = frame.candidates(far)
        if any(all(map(thing.is_nearer_than, rivals)) for thing in frame.clear(near)):
            yield Fact(wordings.NEARER, f'The {near}.', tuple(sorted((near, far))))
            yield Fact(wordings.IS_NEARER, 'Yes.', (near, far))
            yield Fact(wordings.IS_NEARER, 'No.', (far, near))


@QUESTIONS.register_module()
@in_every_frame
def distance(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    for name in classes:
        if (is_close := _is_close(frame, name)) is not None:
            yield Fact(wordings.CLOSE_OR_FAR, 'Close.' if is_close else 'Far.', (name,))
            yield Fact(wordings.IS_CLOSE, _yes_or_no(is_close), (name,))
            yield Fact(wordings.IS_FAR, _yes_or_no(not is_close), (name,))
        if (thing := frame.nearest(name)) and thing.distance is not None:
            for answer, (least, most) in _RANGES.items():
                if least <= thing.distance <= most:
                    yield Fact(wordings.METRES, answer, (name,))


@QUESTIONS.register_module()
@in_every_frame
def ground(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    surfaces = [name for name in classes if role_of(name) == Role.GROUND]
    for name in filter(frame.clear, classes):
        on, possible = ({x.ground for x in own(name)} for own in (frame.clear, frame.candidates))
        for surface in surfaces:
            if surface in on or all(x and _are_apart(x, surface) for x in possible):
                yield Fact(wordings.IS_ON, _yes_or_no(surface in on), (name, surface))
        if (thing := frame.nearest(name)) and thing.ground and not _is_marking(thing.ground):
            yield Fact(wordings.GROUND, f'{thing.ground.capitalize()}.', (name,))


@QUESTIONS.register_module()
@in_every_frame
def attribute(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    """An attribute that is not given may still be true, so only exclusive ones are offered."""
    for name in classes:
        thing = frame.nearest(name)
        given = [words.removeprefix('is ') for words in thing.attributes] if thing else []
        keys = [words.rpartition(' ')[0] for words in given]
        for words, key in zip(given, keys, strict=True):
            if groups := [str(n) for n, group in enumerate(_EXCLUSIVE) if words in group]:
                # The group's number is in no wording. It keeps the groups' answers apart.
                for group in groups:
                    yield Fact(wordings.ATTRIBUTE, f'{words.capitalize()}.', (name, group))
            elif key.endswith(_PROPERTIES) and keys.count(key) == 1:
                yield Fact(wordings.PROPERTY, f'{words.split()[-1].capitalize()}.', (name, key))


@QUESTIONS.register_module()
def motion(frames: Sequence[FrameTruth], classes: Sequence[str]) -> Iterator[Fact]:
    """Motion relative to the camera, from the first frame to the last."""
    if len(frames) < 2 or len({frame.camera for frame in frames}) > 1:
        return
    for name in classes:
        before, now = frames[0].nearest(name), frames[-1].nearest(name)
        if not (before and now and now.track is not None and before.track == now.track):
            continue
        is_whole = not (is_cut(before.box) or is_cut(now.box))
        if before.distance is not None and now.distance is not None:
            if abs(gain := before.distance - now.distance) > max(1.5, 0.1 * now.distance):
                yield Fact(wordings.APPROACH, _yes_or_no(gain > 0), (name,))
        elif is_whole:
            wider, higher = (_side(now, axis) / _side(before, axis) for axis in (0, 1))
            if min(wider, higher) > 1.12 or max(wider, higher) < 1 / 1.12:
                yield Fact(wordings.APPROACH, _yes_or_no(higher > 1), (name,))
        shifts = [now.box[edge] - before.box[edge] for edge in (0, 2)]
        if is_whole and (min(shifts) > 0.04 or max(shifts) < -0.04):
            yield Fact(wordings.SHIFT, 'Right.' if shifts[0] > 0 else 'Left.', (name,))


@QUESTIONS.register_module()
def camera(frames: Sequence[FrameTruth], classes: Sequence[str]) -> Iterator[Fact]:
    if not 1 < len(frames) == len({frame.camera for frame in frames} - {None}):
        return
    for name in classes:
        seen = {str(frame.camera): frame.has(name) for frame in frames}
        for view, is_seen in seen.items():
            if is_seen is not None:
                yield Fact(wordings.IN_CAMERA, _yes_or_no(is_seen), (name, view))
            if is_seen and list(seen.values()).count(False) == len(seen) - 1:
                yield Fact(wordings.CAMERA, f'{view}.', (name,))


@QUESTIONS.register_module()
@in_every_frame
def description(frame: FrameTruth, classes: Sequence[str]) -> Iterator[Fact]:
    # A class that hopmm does not know may be a road user too.
    users = [x for x in frame.things if x.role in (Role.ROAD_USER, Role.UNKNOWN) and not x.is_tiny]
    groups = Counter((thing.name, _place_of(thing)) for thing in users)
    is_certain = all(x.is_clear and x.stands and x.name in classes and _place_of(x) for x in users)
    if not (is_certain and 0 < len(groups) <= 3 and len(users) <= 6) or frame.unlabelled:
        return
    phrases = []
    for (name, where), number in sorted(groups.items()):
        if any(thing.is_region for thing in users):
            phrases.append(f'at least one {name} {where}')
        else:
            what = f'{_NUMBERS[number - 2]} {Name(name):s}' if number > 1 else f'{Name(name):a}'
            phrases.append(f'{what} {where}')
    text = ' and '.join(filter(None, [', '.join(phrases[:-1]), phrases[-1]]))
    yield Fact(wordings.DESCRIPTION, f'{text[0].upper()}{text[1:]}.', is_open=True)


def _is_there(frame: FrameTruth, classes: Sequence[str], *places: str) -> Iterator[Fact]:
    for where in places:
        question = wordings.PRESENCE[where, frame.faces_ahead]
        for name in classes:
            if (is_there := frame.has(name, where)) is not None:
                yield Fact(question, _yes_or_no(is_there), (name,))


def _is_close(frame: FrameTruth, name: str) -> bool | None:
    known = {thing: thing.metres for thing in frame.clear(name) if thing.metres}
    if not known or min(most for _, most in known.values()) <= _CLOSE:
        return True if known else None
    if any(thing.is_region and not thing.ground for thing in known):
        return None  # it may only look small, as behind a fence
    foot = max(thing.box[3] for thing in known)
    # A hidden thing looks smaller than it is, so it must also stand no lower in the frame.
    are_far = (
        (x.metres is None or x.metres[0] >= _FAR)
        and (x in known or x.distance is not None or x.box[3] <= foot)
        for x in frame.candidates(name)
    )
    return False if all(are_far) else None


def _are_apart(first: str, second: str) -> bool:
    """Whether being on one kind of ground rules out the other. A crosswalk is on the road."""
    return first != second and not (_is_marking(first) or _is_marking(second))


def _is_marking(ground: str) -> bool:
    return noun_of(ground) in ('lane', 'crosswalk', 'crossing', 'marking', 'area', 'shoulder')


def _place_of(thing: Thing) -> str | None:
    if 'center' in thing.inside:
        return 'in the center'
    sides = [side for side in ('left', 'right') if side in thing.inside]
    return f'on the {sides[0]}' if len(sides) == 1 else None


def _side(thing: Thing, axis: int) -> float:
    return thing.box[axis + 2] - thing.box[axis]


def _yes_or_no(is_true: bool) -> str:
    return 'Yes.' if is_true else 'No.'
