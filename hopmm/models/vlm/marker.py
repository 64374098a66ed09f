"""What an exported VLM's prompts had in training, which hopmm notes in the VLM's config.json."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hopmm.errors import UserError
from hopmm.models.vlm.llm import VLMLanguageModel

_KEY, _VERSION = 'hopmm', 1


@dataclass(frozen=True)
class Marker:
    """The parts of a prompt that a chat template does not add. By default, those of any VLM."""

    word_hints: Sequence[str] = ()
    """The types of the hints in words that it cannot answer without."""
    frame_label: str | None = None
    list_choices: bool = True
    video: Mapping | None = None
    """How frames were sampled from a video."""

    @classmethod
    def of(cls, model: Any) -> 'Marker':
        labels = model.llm.prompts.labels
        needed = [] if model.hint_dropout else model.word_hints
        kinds = [type(model.hints[name]).__name__ for name in needed]
        return cls(kinds, labels and labels.template, model.list_choices, asdict(model.video))

    def write(self, folder: Path) -> None:
        """Adds itself to the config, which transformers keeps through further tuning."""
        path = folder / 'config.json'
        config = json.loads(path.read_bytes()) | {_KEY: {'version': _VERSION, **asdict(self)}}
        path.write_text(json.dumps(config, indent=2), encoding='utf-8')


def check_marker(llm: Any, word_hints: Sequence[type], frame_label: str | None) -> Marker:
    """Returns the marker of the LLM's source. Refuses a model that lacks its words or labels."""
    source, noted = _noted_beside(llm)
    if noted.pop('version', _VERSION) != _VERSION:
        raise UserError(f'{source} was exported by a newer hopmm; upgrade hopmm')
    marker = Marker(**noted)
    lacking = Counter(marker.word_hints) - Counter(kind.__name__ for kind in word_hints)
    needs = [f'a {kind} in model.hints' for kind in lacking.elements()]
    if marker.frame_label and frame_label is None:
        needs.append(f'model.frame_label={marker.frame_label!r}')
    if needs:
        raise UserError(
            f'{source} was trained with text beside each frame, which this model would leave out; '
            f'use the model that it was exported from, or a config with {" and ".join(needs)}'
        )
    return marker


def _noted_beside(llm: Any) -> tuple[Any, dict]:
    if isinstance(llm, VLMLanguageModel):
        default = {'list_choices': not _is_unmarked_export(Path(llm.base.name))}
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
