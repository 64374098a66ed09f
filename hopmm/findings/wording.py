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
    """Describes `clip[position]` in as many sentences as `fits` allows, and says if it omits any.

    `horizon` is the horizon's position in the frame, from 0 at the top to 1 at the bottom.
    """
    camera = clip[position].frame.camera
    opening = f' Detected by {camera}:' if camera else ' Detected:'
    sentences = list(_Narrator(clip, position, horizon).sentences()) or [' nothing.']
    first_clause = f'{opening}{sentences[0].partition(";")[0].rstrip(".")}.{_CUT_SHORT}'
    text = first_clause if fits(first_clause) else ''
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
        """Yields a sentence per object class, then per detailed object, then per scenery class."""
        ranked = sorted(self.scene.findings, key=_importance)
        groups: dict[str, list[Finding]] = defaultdict(list)
        for finding in ranked:
            groups[finding.label].append(finding)
        objects = {label: group for label, group in groups.items() if role_of(label).is_countable}
        yield from map(self._summary, objects.values())
        others = {finding for group in objects.values() for finding in group[1:]}
        for finding in ranked:
            if finding in others and finding.has_details:
                yield f' Another {self._portrait(finding)}.'
        yield from (self._summary(group) for label, group in groups.items() if label not in objects)

    def _summary(self, group: Sequence[Finding]) -> str:
        """Describes one class: where its objects are, how many, and the nearest one's details."""
        nearest, label, places = group[0], group[0].label, _places(group)
        # The label is repeated for each place, or a small LLM confuses what is where.
        clauses = [', '.join(f'{label} {place}' for place in places)]
        if role_of(label).is_countable and max(len(group), len(places)) > 1:
            clauses.append(f'{len(group)} in all')
        if len(group) > 1 and nearest.has_details:
            clauses.append(f'nearest {self._portrait(nearest)}')
        elif details := self._details(nearest):
            clauses.append(f'nearest {label}: {", ".join(details)}')
        if grounds := set(map(self._ground, group[1:])) - {self._ground(nearest), None}:
            clauses.append(f'another {label} on the {" and the ".join(sorted(map(str, grounds)))}')
        return f' {"; ".join(clauses)}.'

    def _portrait(self, finding: Finding) -> str:
        where = ' and '.join(_places([finding]))
        return f'{finding.label} {where}: {", ".join(self._details(finding))}'.removesuffix(': ')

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
        """Describes the motion since the last earlier frame that has the same track."""
        for scene in reversed(self.earlier if finding.track is not None else ()):
            for before in scene.findings:
                if (before.track, before.label) != (finding.track, finding.label):
                    continue
                then, now = _time_of(before, scene), _time_of(finding, self.scene)
                if then is None or now is None:
                    return geometry.motion_between(before, finding, None)
                if then != now:  # else one finding serves both frames, and shows no motion
                    return geometry.motion_between(before, finding, abs(now - then))
        return []


def _time_of(finding: Finding, scene: Scene) -> float | None:
    return scene.frame.time if finding.time is None else finding.time


def _importance(finding: Finding) -> tuple:
    """The sort key: role, then distance, then the lowest bottom edge or the largest area."""
    nearness = geometry.box_of(finding)[3] if _stands(finding) else geometry.area_of(finding)
    distance = float('inf') if finding.distance is None else finding.distance
    return role_of(finding.label), distance, -nearness, finding.label


def _stands(finding: Finding) -> bool:
    """Whether the finding's bottom edge marks where it stands, unlike for signs and scenery."""
    return role_of(finding.label) in (Role.ROAD_USER, Role.OBSTACLE, Role.UNKNOWN)


def _places(group: Sequence[Finding]) -> list[str]:
    """Names the group's positions from left to right, with only the outermost sector per side."""
    reached = set().union(*map(geometry.sectors_of, group))
    left, right = (
        next((f'on the {name}' for name in (f'{side} edge', side) if name in reached), '')
        for side in ('left', 'right')
    )
    halves = [name for name in ('left of center', 'right of center') if name in reached]
    middle = 'in the center' if len(halves) == 2 else ''.join(halves)
    return [place for place in (left, middle, right) if place]
