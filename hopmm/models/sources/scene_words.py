"""The hint that describes any perception model's findings in words. It is not in the paper."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hopmm.config.components import build, resolve
from hopmm.errors import UserError, naming, require_positive_int
from hopmm.models.encoders import Encoder
from hopmm.models.feature_cache import columns_read_by
from hopmm.models.hints.base import WordHint
from hopmm.models.sources.base import FindingSource
from hopmm.models.sources.column import column_sources
from hopmm.models.token_source import Extractor, features_of
from hopmm.readers.findings.finding import Finding, Found
from hopmm.readers.findings.geometry import merge_sources
from hopmm.readers.findings.wording import FirstNarrator, Narrator, Observation
from hopmm.registry import HINTS, SOURCES
from hopmm.structures import Context, Features

_NARRATORS = {1: FirstNarrator, 2: Narrator}


@HINTS.register_module()
class SceneWords(WordHint):
    """A hint in words that describes what detectors, segmenters or your own files find in a frame.

    The text says how many objects there are, where and how near they are, what they stand on, and
    how tracked ones move. The most important come first: road users from the nearest on, then
    obstacles, signals and the scenery. A frame that no source knows about gets no text. The hint
    has no weights to learn.

    ```python
    scene = dict(type='SceneWords', sources=dict(detr=dict(type='HFDetector')))
    model = dict(hints=dict(scene=scene))
    ```

    Args:
        text_width: The width of the LLM's embeddings. Injected.
        sources: The configs of `FindingSource`s by name. A value of None drops that source. If two
            find the same object under the same word, the first one's finding is used.
        max_tokens: The limit on one frame's text, in tokens. A truncated text says that it is.
        horizon: The horizon's height in the frame, from 0 at the top to 1 at the bottom, if all
            your cameras share it. Nearness then follows from how far below it an object stands.
            By default it follows from the object's size. A source's distance overrules both.
        wording: The version of the text. A stored model keeps the one that it was trained on.
    """

    def __init__(
        self,
        text_width: int,
        sources: Mapping[str, Mapping | None],
        max_tokens: int = 128,
        horizon: float | None = None,
        wording: int = 2,
    ) -> None:
        super().__init__()
        require_positive_int('max_tokens', max_tokens)
        if not (horizon is None or (isinstance(horizon, int | float) and 0 <= horizon < 1)):
            raise UserError(f'horizon must be from 0 to below 1, not {horizon!r}')
        if wording not in list(_NARRATORS):
            raise UserError(
                f'wording must be 1 or 2, not {wording!r}; a later one needs an upgrade'
            )
        self.narrator = _NARRATORS[wording]
        self.out_width, self.max_tokens, self.horizon = text_width, max_tokens, horizon
        self.sources: Any = nn.ModuleDict()
        for name, source in named_sources(sources).items():
            try:
                self.sources[name] = build(SOURCES, source, f'sources.{name}', FindingSource)
            except KeyError as error:  # nn.ModuleDict rejects some names
                raise UserError(f'sources: give {name!r} another name') from error
        for column in column_sources(self):
            column.gap = self.narrator.gap
        parts: list[Any] = list(self.sources.values())
        self.reads = {'frames', 'clips'}.union(*(each.reads for each in parts))
        self.reads_columns = columns_read_by(parts)

    @property
    def cached_parts(self) -> Mapping[str, Extractor]:
        return {name: each for name, each in self.sources.items() if each.has_frozen_half}

    @property
    def example_fields(self) -> dict[str, Any]:
        return {k: v for each in self.sources.values() for k, v in each.example_fields.items()}

    def check_declarations(self) -> None:
        for source in self.sources.values():
            source.check_declarations()

    def check_encoder(self, encoder: Encoder) -> None:
        for name, source in self.sources.items():
            with naming(f'sources.{name}'):
                source.check_encoder(encoder)

    def findings_by_frame(self, features: Features, context: Context) -> list[list[Finding]]:
        """Returns each frame's findings from all sources, for the arguments of `forward`."""
        return [found or [] for found in self._merged(features, context)]

    def describe(self, features: Features, context: Context) -> list[str]:
        def fits(text: str) -> bool:
            return context.count_tokens(text) <= self.max_tokens

        scenes = list(map(Observation, context.frames, self._merged(features, context)))
        clips = [scenes[rows.start : rows.stop] for rows in context.rows_by_clip()]
        return [self._text(clip, n, fits) for clip in clips for n in range(len(clip))]

    def _text(self, clip: list[Observation], position: int, fits: Callable[[str], bool]) -> str:
        if clip[position].findings is None:
            return ''
        if not (text := self.narrator(clip, position, self.horizon).describe(fits)):
            raise UserError(
                f'max_tokens={self.max_tokens} leaves SceneWords no room for a sentence'
            )
        return text

    def _merged(self, features: Features, context: Context) -> list[Found]:
        by_source = []
        for name, source in self.sources.items():
            found = source(features_of(name, features), source.declared_inputs(context))
            by_source.append(map(self.narrator.reword, found))
        return list(map(merge_sources, zip(*by_source, strict=True)))


def finding_sources(hint: Mapping) -> dict[str, Mapping]:
    """Returns the source configs of a `SceneWords` config by name, or `{}` for another hint."""
    is_scene = 'sources' in hint and issubclass(resolve(HINTS, hint, 'model.hints'), SceneWords)
    return named_sources(hint['sources']) if is_scene else {}


def named_sources(sources: Any) -> dict[str, Mapping]:
    """Validates the `sources` argument, and returns the entries that are not None."""
    is_named = isinstance(sources, Mapping) and 'type' not in sources
    if not is_named or all(source is None for source in sources.values()):
        raise UserError("sources must name a source, as in dict(mine=dict(type='HFDetector'))")
    return {name: source for name, source in sources.items() if source is not None}
