"""A frame's findings as a short text, with the most important first.

A stored model must keep its words, so any change to them needs a new version of the wording.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from hopmm.media.frame import Frame
from hopmm.readers.findings import geometry
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.vocabulary import Role, in_plain_words, role_of, usual_height_of

_CUT_SHORT = ' And more.'
_TO_SEE_MOTION = 0.5  # seconds; in less, ordinary motion is no larger than a box's jitter
_FACES_AHEAD = re.compile(r'(?i)(cam(era)?|ring|front|forward|cent(er|re)|wide|narrow|[\W_])+')


@dataclass(frozen=True)
class Observation:
    """A frame and what was found in it."""

    frame: Frame
    findings: Found


class Narrator:
    """Describes `clip[position]`, and says only what it has grounds for.

    Args:
        horizon: The horizon's position in the frame, from 0 at the top to 1 at the bottom. With
            None, distances are estimated from the usual heights of objects.
    """

    gap: ClassVar[Found] = None
    """The findings of a frame that a list of times or a YOLO folder passes over."""

    def __init__(
        self, clip: Sequence[Observation], position: int, horizon: float | None = None
    ) -> None:
        self.seen, self.horizon = clip[position], horizon
        self.findings, self.camera = self.seen.findings or [], self.seen.frame.camera
        # Another camera's boxes cannot be compared with this one's.
        self.earlier = [seen for seen in clip[:position] if seen.frame.camera == self.camera]
        self.names_tracks = len(clip) > 1
        self.grounds = [f for f in self.findings if self.role_of(f) == Role.GROUND]

    def describe(self, fits: Callable[[str], bool]) -> str:
        """Returns as many sentences as `fits` allows, and says if it omits any."""
        opening = f' Detected by {self.camera}:' if self.camera else ' Detected:'
        sentences = list(self._sentences()) or [' nothing.']
        # If no sentence fits, the first one's places do, or else its first place.
        starts = (re.split(end, sentences[0])[0].rstrip('.') for end in (';', '[;,]'))
        text = next(filter(fits, (f'{opening}{start}.{_CUT_SHORT}' for start in starts)), '')
        for count in range(1, len(sentences) + 1):
            longer = opening + ''.join(sentences[:count])
            if not fits(longer + _CUT_SHORT):
                whole = opening + ''.join(sentences)
                return whole if fits(whole) else text
            text = longer + _CUT_SHORT * (count < len(sentences))
        return text

    @staticmethod
    def reword(found: Found) -> Found:
        """Puts one source's labels and attributes into plain words, before sources are merged."""
        return found and in_plain_words(found)

    def role_of(self, finding: Finding) -> Role:
        if (role := role_of(finding.label)) == Role.UNKNOWN and finding.source_label:
            return role_of(finding.source_label)
        return role

    def estimate_distance(self, finding: Finding) -> float | None:
        """Returns rough metres, or None if the picture gives no ground for any."""
        if self.role_of(finding) > Role.OBSTACLE or finding.is_crowd:
            return None
        if self.horizon is not None:
            return geometry.distance_by_horizon(finding, self.horizon)
        if finding.is_region and self.grounds and not self._ground(finding):
            return None  # something hides its lower part
        height = usual_height_of(finding.source_label or '') or usual_height_of(finding.label)
        return height and geometry.distance_by_size(finding, height, self.seen.frame)

    def rank_distance(self, finding: Finding) -> float | None:
        """Returns the metres by which findings are put in order."""
        if finding.distance is not None:
            return finding.distance
        if (metres := self.estimate_distance(finding)) is not None or not self._stands(finding):
            return metres
        # It is no farther than whatever stands higher in the frame.
        foot = geometry.box_of(finding)[3]
        return min((far for other, far in self._estimates if other <= foot), default=None)

    def count(self, group: Sequence[Finding], places: int) -> str | None:
        if any(finding.is_crowd for finding in group):
            return 'many'
        if any(finding.is_region for finding in group):
            return f'in {len(group)} places' if len(group) > 1 else None
        return f'{len(group)} in all' if max(len(group), places) > 1 else None

    def motion(self, before: Finding, now: Finding, seconds: float | None) -> list[str | None]:
        """Describes motion relative to the camera, which may itself be moving."""
        is_measured = before.distance is not None and now.distance is not None
        approach = geometry.approach_between(before, now, seconds)
        if any(geometry.is_cut(geometry.box_of(each)) for each in (before, now)):
            return [approach] if is_measured else []
        shift = geometry.shift_between(before, now)
        shift = shift and shift + ' in the image' * self.sides_may_mislead
        if approach and not is_measured and geometry.growth_between(before, now).prod() < 0:
            return [shift]  # wider and lower, say, as when it goes behind the bonnet
        is_still = not (approach or shift) and (seconds is None or seconds >= _TO_SEE_MOTION)
        return ['keeping its place'] if is_still else [approach, shift]

    @cached_property
    def sides_may_mislead(self) -> bool:
        """Whether the image's left may not be the vehicle's, as for a rear or a side camera."""
        return bool(self.camera and not _FACES_AHEAD.fullmatch(self.camera))

    @cached_property
    def _estimates(self) -> list[tuple[float, float]]:
        """The bottom edge and the distance of each finding that has one."""
        known = ((f, f.distance or self.estimate_distance(f)) for f in self.findings)
        return [(geometry.box_of(f)[3], far) for f, far in known if far and self._stands(f)]

    def _sentences(self) -> Iterator[str]:
        """Yields a sentence per object class, then per detailed object, then per scenery class."""
        ranked = sorted(self.findings, key=self._importance)
        groups: dict[str, list[Finding]] = defaultdict(list)
        for finding in ranked:
            groups[finding.label].append(finding)
        objects = {label: own for label, own in groups.items() if self.role_of(own[0]).is_countable}
        yield from map(self._summary, objects.values())
        others = {finding for group in objects.values() for finding in group[1:]}
        for finding in ranked:
            if finding in others and finding.has_details:
                yield f' Another {self._portrait(finding)}.'
        yield from (self._summary(group) for label, group in groups.items() if label not in objects)

    def _importance(self, finding: Finding) -> tuple:
        """The sort key: role, then distance, then the lowest bottom edge or the largest area."""
        size = geometry.box_of(finding)[3] if self._stands(finding) else geometry.area_of(finding)
        metres = self.rank_distance(finding)
        return self.role_of(finding), math.inf if metres is None else metres, -size, finding.label

    def _summary(self, group: Sequence[Finding]) -> str:
        """Describes one class: where its objects are, how many, and the nearest one's details."""
        nearest, label, places = group[0], group[0].label, self._places(group)
        # The label is repeated for each place, or a small LLM confuses what is where.
        clauses = [', '.join(f'{label} {place}' for place in places)]
        if self.role_of(nearest).is_countable and (count := self.count(group, len(places))):
            clauses.append(count)
        if len(group) > 1 and nearest.has_details:
            clauses.append(f'nearest {self._portrait(nearest)}')
        elif details := self._details(nearest):
            clauses.append(f'nearest {label}: {", ".join(details)}')
        if grounds := set(map(self._ground, group[1:])) - {self._ground(nearest), None}:
            clauses.append(f'another {label} on the {" and the ".join(sorted(map(str, grounds)))}')
        return f' {"; ".join(clauses)}.'

    def _portrait(self, finding: Finding) -> str:
        where = ' and '.join(self._places([finding]))
        return f'{finding.label} {where}: {", ".join(self._details(finding))}'.removesuffix(': ')

    def _details(self, finding: Finding) -> list[str]:
        details = [f'#{finding.track}'] if self.names_tracks and finding.track is not None else []
        details += finding.attributes
        if finding.distance is not None:
            details.append(f'{finding.distance:.{int(finding.distance < 10)}f} m away')
        elif (metres := self.estimate_distance(finding)) is not None:
            details.append(geometry.nearness_of(metres))
        if ground := self._ground(finding):
            details.append(f'on the {ground}')
        return [*details, *filter(None, self._motion_since_last_seen(finding))]

    def _places(self, group: Sequence[Finding]) -> list[str]:
        """Names the group's positions from left to right, with one sector for each side."""
        reached = set().union(*map(geometry.sectors_of, group))
        the = "the image's" if self.sides_may_mislead else 'the'
        left, right = (
            next((f'on {the} {name}' for name in (f'{side} edge', side) if name in reached), '')
            for side in ('left', 'right')
        )
        halves = [name for name in ('left of center', 'right of center') if name in reached]
        middle = f'in {the} center' if len(halves) == 2 else ''.join(halves)
        if self.sides_may_mislead:
            middle = middle.replace('of center', f'of {the} center')
        return [place for place in (left, middle, right) if place]

    def _stands(self, finding: Finding) -> bool:
        """Whether the bottom edge may mark where it stands, unlike for signs and scenery."""
        return self.role_of(finding) in (Role.ROAD_USER, Role.OBSTACLE, Role.UNKNOWN)

    def _ground(self, finding: Finding) -> str | None:
        return geometry.ground_under(finding, self.grounds) if self._stands(finding) else None

    def _motion_since_last_seen(self, finding: Finding) -> list[str | None]:
        for seen in reversed(self.earlier if finding.track is not None else ()):
            for before in seen.findings or ():
                if (before.track, before.label) != (finding.track, finding.label):
                    continue
                then, now = _time_of(before, seen), _time_of(finding, self.seen)
                if then is None or now is None:
                    return self.motion(before, finding, None)
                if then != now:  # else one finding serves both frames, and shows no motion
                    return self.motion(before, finding, abs(now - then))
        return []


class FirstNarrator(Narrator):
    """Wording 1, which stored models were trained on. It must not change."""

    sides_may_mislead = False
    gap: ClassVar[Found] = []

    @staticmethod
    def reword(found: Found) -> Found:
        return found

    def role_of(self, finding: Finding) -> Role:
        return role_of(finding.label, wording=1)

    def estimate_distance(self, finding: Finding) -> float | None:
        horizon = 0.5 if self.horizon is None else self.horizon
        return geometry.distance_by_horizon(finding, horizon) if self._stands(finding) else None

    def rank_distance(self, finding: Finding) -> float | None:
        return finding.distance

    def count(self, group: Sequence[Finding], places: int) -> str | None:
        return f'{len(group)} in all' if max(len(group), places) > 1 else None

    def motion(self, before: Finding, now: Finding, seconds: float | None) -> list[str | None]:
        words = [
            geometry.approach_between(before, now, seconds),
            geometry.shift_between(before, now),
        ]
        return words if any(words) else ['keeping its place']


def _time_of(finding: Finding, seen: Observation) -> float | None:
    return seen.frame.time if finding.time is None else finding.time
