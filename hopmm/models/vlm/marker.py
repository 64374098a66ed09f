"""What an exported VLM's prompts had in training, which hopmm notes in the VLM's config.json."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hopmm.config.migrations import SEPARATE_IMAGES
from hopmm.errors import UserError
from hopmm.models.vlm.clips import MAX_VISUAL_TOKENS, ClipProcessor
from hopmm.models.vlm.llm import VLMLanguageModel

_KEY, _VERSION = 'hopmm', 2


@dataclass(frozen=True)
class Marker:
    """The parts of a prompt that a chat template does not add. By default, those of any VLM."""

    word_hints: Sequence[str] = ()
    """The types of the hints in words that it cannot answer without."""
    frame_label: str | None = None
    """Its template. None stands for the default labels, and an empty one for no labels."""
    list_choices: bool = True
    video: Mapping | None = None
    """How frames were sampled from a video."""
    video_input: bool = True
    max_visual_tokens: int = MAX_VISUAL_TOKENS
    video_sizes: Sequence | None = None
    """See `ClipProcessor.video_sizes`."""

    @classmethod
    def of(cls, model: Any) -> 'Marker':
        prompts, clips = model.llm.prompts, clips_of(model.llm)
        needed = [] if model.hint_dropout else model.word_hints
        kinds = [type(model.hints[name]).__name__ for name in needed]
        label = None if prompts.has_default_labels else getattr(prompts.labels, 'template', '')
        reading: tuple = False, 0
        if clips:
            reading = clips.video_input, clips.max_visual_tokens, clips.video_sizes
        return cls(kinds, label, model.list_choices, asdict(model.video), *reading)

    def write(self, folder: Path) -> None:
        """Adds itself to the config, which transformers keeps through further tuning."""
        path = folder / 'config.json'
        config = json.loads(path.read_bytes()) | {_KEY: {'version': _VERSION, **asdict(self)}}
        path.write_text(json.dumps(config, indent=2), encoding='utf-8')


def check_marker(llm: Any, word_hints: Sequence[type], frame_label: str | None) -> Marker:
    """Returns the marker of the LLM's source. Refuses a model that lacks its words or labels."""
    source, noted = _noted_beside(llm)
    if (version := noted.pop('version', _VERSION)) not in (1, _VERSION):
        raise UserError(f'{source} was exported by a newer hopmm; upgrade hopmm')
    if version == 1:
        noted |= SEPARATE_IMAGES | {'frame_label': noted.get('frame_label') or ''}
    marker = Marker(**noted)
    lacking = Counter(marker.word_hints) - Counter(kind.__name__ for kind in word_hints)
    needs = [f'a {kind} in model.hints' for kind in lacking.elements()]
    if marker.frame_label and not frame_label:
        needs.append(f'model.frame_label={marker.frame_label!r}')
    if needs:
        raise UserError(
            f'{source} was trained with text beside each frame, which this model would leave out; '
            f'use the model that it was exported from, or a config with {" and ".join(needs)}'
        )
    return marker


def clips_of(llm: Any) -> ClipProcessor | None:
    return getattr(getattr(llm, 'prompts', None), 'clips', None)


def _noted_beside(llm: Any) -> tuple[Any, dict]:
    if isinstance(llm, VLMLanguageModel):
        is_export = _is_unmarked_export(Path(llm.base.name))
        default = {'version': 1, 'list_choices': False} if is_export else {}
        return llm.base.name, dict(getattr(llm.base.config, _KEY, default))
    source = getattr(getattr(llm, 'lm', None), 'source', None)
    if source and (path := Path(source, 'config.json')).is_file():
        return source, json.loads(path.read_bytes()).get(_KEY, {})
    return source, {}


def _is_unmarked_export(folder: Path) -> bool:
    """The first plain exports listed no choices. Only their bare generation config shows them."""
    path = folder / 'generation_config.json'
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    is_bare = settings.keys() == {'eos_token_id', 'pad_token_id', 'transformers_version'}
    return is_bare and isinstance(settings['eos_token_id'], list)
