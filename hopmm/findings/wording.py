"""A frame's findings as a short text, with the most important first."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hopmm.findings import geometry
from hopmm.findings.finding import Finding
from hopmm.findings.vocabulary import Role, role_of
from hopmm.media.frame import Frame

_CUT_SHORT = ' And more.'


@dataclass(frozen=True)
class Scene:
    """A frame and what was found in it."""

    frame: Frame
    findings: Sequence[Finding]


def describe_scene(
    clip: Sequence[Scene], position: int, horizon: float, fits: Callable[[str], bool]
) -> str:
    """Tells `clip[position]` in as many sentences as `fits` allows, and says if more are left.

    Args:
        horizon: Its height in the frame, from 0 at the top to 1 at the bottom.
    """
    camera = clip[position].frame.camera
    opening = f' Detected by {camera}:' if camera else ' Detected:'
    sentences = list(_Narrator(clip, position, horizon).sentences()) or [' nothing.']
    text = ''
    for count in range(1, len(sentences) + 1):
        longer = opening + ''.join(sentences[:count])
        if not fits(longer + _CUT_SHORT):
            whole = opening + ''.join(sentences)
            return whole if fits(whole) else text
        text = longer + _CUT_SHORT * (count < len(sentences))
    return text


class _Narrator:
    def __init__(self, clip: Sequence[Scene], position: int, horizon: float) -> None:
        self.scene, self.horizon = clip[position], horizon
        # Another camera's boxes cannot be compared with this one's.
        self.earlier = [s for s in clip[:position] if s.frame.camera == self.scene.frame.camera]
        self.names_tracks = len(clip) > 1
        self.grounds = [f for f in self.scene.findings if role_of(f.label) == Role.GROUND]

    def sentences(self) -> Iterator[str]:
        """One for each kind of object, then for single objects, then for each kind of scenery."""
        ranked = sorted(self.scene.findings, key=_importance)
        groups: dict[str, list[Finding]] = defaultdict(list)
        for finding in ranked:
            groups[finding.label].append(finding)
        objects = {label: group for label, group in groups.items() if role_of(label).is_countable}
        yield from map(self._summary, objects.values())
        others = {finding for group in objects.values() for finding in group[1:]}
        for finding in ranked:
            if finding in others and _is_known_apart(finding):
                details = ', '.join(self._details(finding))
                yield f' Another {finding.label}: {_places([finding])}; {details}.'
        yield from (self._summary(group) for label, group in groups.items() if label not in objects)

    def _summary(self, group: Sequence[Finding]) -> str:
        """How many there are and where, and all that is known of the nearest."""
        nearest = group[0]
        is_counted = len(group) > 1 and role_of(nearest.label).is_countable
        text = f' {nearest.label}{f" ({len(group)})" * is_counted}: {_places(group)}'
        if details := self._details(nearest):
            # Which one is meant matters where they may differ in more than their distance.
            which = f' ({_places([nearest])})' if _is_known_apart(nearest) else ''
            text += f'; {f"nearest{which}: " * is_counted}{", ".join(details)}'
        if grounds := set(map(self._ground, group[1:])) - {self._ground(nearest), None}:
            text += f'; others on the {" and the ".join(sorted(map(str, grounds)))}'
        return f'{text}.'

    def _details(self, finding: Finding) -> list[str]:
        details = [f'#{finding.track}'] if self.names_tracks and finding.track is not None else []
        details += finding.attributes
        if finding.distance is not None:
            details.append(f'{finding.distance:.{int(finding.distance < 10)}f} m away')
        elif _stands(finding):
            details.append(geometry.nearness_of(finding, self.horizon))
        if ground := self._ground(finding):
            details.append(f'on the {ground}')
        return details + self._motion(finding)

    def _ground(self, finding: Finding) -> str | None:
        return geometry.ground_under(finding, self.grounds) if _stands(finding) else None

    def _motion(self, finding: Finding) -> list[str]:
        """Since the last frame that showed its track."""
        for scene in reversed(self.earlier if finding.track is not None else ()):
            for before in scene.findings:
                if (before.track, before.label) == (finding.track, finding.label):
                    then, now = scene.frame.time, self.scene.frame.time
                    seconds = None if then is None or now is None else abs(now - then)
                    return geometry.motion_between(before, finding, seconds)
        return []


def _importance(finding: Finding) -> tuple:
    """By role, then nearest first: by distance, else by how low it stands or how large it is."""
    nearness = geometry.box_of(finding)[3] if _stands(finding) else geometry.area_of(finding)
    distance = float('inf') if finding.distance is None else finding.distance
    return role_of(finding.label), distance, -nearness, finding.label


def _stands(finding: Finding) -> bool:
    """Whether its lowest point is on the ground. A sign's is not, and scenery has no one place."""
    return role_of(finding.label) in (Role.ROAD_USER, Role.OBSTACLE, Role.UNKNOWN)


def _is_known_apart(finding: Finding) -> bool:
    """Whether more is known of it than its kind's summary can say."""
    return finding.track is not None or finding.distance is not None or bool(finding.attributes)


def _places(group: Sequence[Finding]) -> str:
    covered = set().union(*map(geometry.sectors_of, group))
    if len(covered) == len(geometry.SECTORS):
        return 'all across'
    return ', '.join(name for name in geometry.SECTORS if name in covered)
