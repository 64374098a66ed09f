"""`check_data`'s report as text."""

from collections.abc import Mapping
from typing import Any

from hopmm.errors import some_of

_COUNTS = ('samples', 'conversations', 'text_only', 'clips', 'drives', 'images', 'videos')


def describe(report: Mapping[str, Any]) -> str:
    """The problems come first, so that the summary stays on the screen after many of them."""
    counts = {name: report[name] for name in _COUNTS if report[name] or name == 'samples'}
    if counts.get('conversations') == report['samples']:
        del counts['conversations']
    tokens, blind = dict(report['tokens']), report['blind_accuracy']
    unit = tokens.pop('unit')
    facts = {
        'File': f'{report["file"]} ({report["format"]})',
        'Counts': ', '.join(f'{count} {name.replace("_", " ")}' for name, count in counts.items()),
        'Other columns': ', '.join(report['other_columns']),
        'Tags': _listed(report['tags']),
        'Findings': _listed(report['findings']),
        'Token lengths': f'in {unit}',
        **{f'  {name}': _listed(spread or {}) for name, spread in tokens.items()},
        'Commonest answers': _listed(
            {_quoted(answer): count for answer, count in report['commonest_answers'].items()}
        ),
        'Blind accuracy': '' if blind is None else f'{blind:.1f}% without looking at the frames',
        **{
            f'Shared {kind}': some_of(names) or 'none'
            for kind, names in report.get('leakage', {}).items()
        },
        'Notes': '; '.join(report['notes']),
        'Problems': f'{len(report["problems"])}, listed above' if report['problems'] else 'none',
    }
    summary = [f'{name:<19}{fact}' for name, fact in facts.items() if fact]
    return '\n'.join([*report['problems'], *[''] * bool(report['problems']), *summary])


def _listed(numbers: Mapping[str, int]) -> str:
    return ', '.join(f'{name} {number}' for name, number in numbers.items())


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f'{text[:37]}...')
