"""Wording 1, which stored models were trained on. It must not change."""

from collections.abc import Sequence
from typing import ClassVar

from hopmm.readers.findings import geometry
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.vocabulary import Role, role_of
from hopmm.readers.findings.wording import Narrator


class FirstNarrator(Narrator):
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
