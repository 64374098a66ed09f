"""What the three parts of one base share: its config, its files, and how it is cut up."""

import hashlib
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from hopmm.config.components import check_keys
from hopmm.errors import UserError, first_line
from hopmm.media.frame import Frame
from hopmm.models.families import Family, family_of
from hopmm.models.llms.int4 import WEIGHTS, adopt_int4
from hopmm.models.pretrained.hub import read_config, read_tokenizer, reading
from hopmm.models.pretrained.modules import (
    Backbone,
    Pretrained,
    architecture_of,
    refuse_misfits,
    without_parameters,
)
from hopmm.models.pretrained.weights import stream_tensors
from hopmm.models.vlm.clips import ClipProcessor
from hopmm.models.vlm.frames import Fit, FrameProcessor
from hopmm.models.vlm.tower import Unreachable, check_split
from hopmm.models.vlm.twins import shrink_architecture, stand_in_processor
from hopmm.utils.compat.transformers_building import quiet_transformers
from hopmm.utils.compat.transformers_versions import UPGRADE

_VALUES_AT_ONCE = 2**22


class Base:
    """A transformers VLM before its weights are loaded.

    Args:
        base: A Hugging Face Hub name or a folder. For random weights, give a dict: `architecture`
            is the model's config, and the optional `tokenizer` names the model whose processor
            to use.
        processor: Options of the image processor.
        is_fused: Whether hints will be fused into the tower's patches.
    """

    def __init__(
        self, base: str | Mapping, processor: Mapping | None = None, is_fused: bool = False
    ) -> None:
        require_recent_transformers()
        self.source: str | None
        if isinstance(base, Mapping):
            check_keys(base, ('architecture', 'tokenizer'), 'model.base', 'a dict as `base`')
            self.source, home = None, base.get('tokenizer')
            self.config = _config_from(base.get('architecture') or {})
        else:
            self.source = home = str(base)
            self.config = read_config(self.source)
        self.is_int4 = bool(self.source) and Path(str(base), WEIGHTS).is_file()
        self.name = home or 'the random base'
        self.model_class = model_class_of(self.config, self.name)
        self.family = family_of(self.config.model_type)
        self.is_known = type(self.family) is not Family
        self.processor = _read_processor(home) if home else stand_in_processor()
        self.frames = FrameProcessor(self.processor, self.config, self.family, processor or {})
        self.clips = ClipProcessor(self.frames)
        obstacle = None if self.is_known else self._why_unsplit()
        if obstacle and is_fused:
            raise UserError(f'{obstacle}; leave model.fusion out, and use hints in words')
        self.is_split = obstacle is None
        """Whether the encoder ends at the tower's patches. If not, it holds the projector too."""
        self._random: Any = None

    @classmethod
    def of(cls, base: 'Base | str | Mapping', processor: Mapping | None = None) -> 'Base':
        return base if isinstance(base, Base) else cls(base, processor)

    @property
    def reasoning_tokens(self) -> tuple[str, ...]:
        """The tokens that open and close the model's reasoning, or an empty tuple."""
        added = self.processor.tokenizer.get_added_vocab().keys()
        return next((pair for pair in self.family.reasoning_tokens if set(pair) <= added), ())

    def process(self, text: str, frames: Sequence[Frame], video: Mapping | None = None) -> Any:
        """Runs transformers' own processor on a rendered prompt, as a reference for hopmm's.

        With `video`, which has the video processor's arguments, the frames are one video.
        """
        bos = self.processor.tokenizer.bos_token
        pictures = [[Image.fromarray(frame.pixels) for frame in frames]] if frames else None
        media = (
            {'videos': pictures, **video} if video else {'images': pictures, **self.frames.options}
        )
        return self.processor(
            **media,
            text=[text],
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors='pt',
        )

    @property
    def end_tokens(self) -> list[int]:
        """The token ids at which transformers' `generate` would stop."""
        ends = None
        with suppress(OSError), quiet_transformers():  # a model need not have the file
            ends = self.source and transformers.GenerationConfig.from_pretrained(self.source)
        ids = ends.eos_token_id if ends else None
        return [ids] if isinstance(ids, int) else list(ids or ())

    def build(self, **options: Any) -> Any:
        """Builds the whole model: on the meta device if it has a source, else randomly."""
        with quiet_transformers():
            if self.source is not None:
                with torch.device('meta'):
                    return self._from_config(**options)
            if self._random is None:  # the parts overlap, and so must get the same weights
                self._random = self._from_config()
            model = deepcopy(self._random)
            if options:
                model.set_attn_implementation(options['attn_implementation'])
            return model

    def load(self, dtype: torch.dtype | None = None, **options: Any) -> Any:
        """Loads the whole model strictly. In the files' own dtype, the default, it is mmapped."""
        if self.is_int4:
            with reading(str(self.source)), quiet_transformers(), without_parameters():
                model = self._from_config(**options)
                tensors = load_file(Path(str(self.source), WEIGHTS))
            for weight in model.parameters():
                weight.data = weight.data.to(dtype or torch.float32)
            refuse_misfits(self.source, adopt_int4(model, tensors))
            return model.eval()
        with reading(str(self.source)), quiet_transformers(), torch.random.fork_rng(devices=[]):
            model, report = self.model_class.from_pretrained(
                self.source,
                config=deepcopy(self.config),
                dtype=dtype or self._stored_dtype(),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        faults = {
            'it lacks': report['missing_keys'],
            'nothing takes': report['unexpected_keys'],
            'another shape in': [name for name, *_ in report['mismatched_keys']],
        }
        refuse_misfits(self.source, faults)
        return model

    @torch.no_grad()
    def _why_unsplit(self) -> str | None:
        """Tries the split on a tiny twin with the same code. Returns why it fails, or None."""
        frame = Frame(np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8))
        try:
            with quiet_transformers(), torch.random.fork_rng(devices=[]), torch.device('cpu'):
                config = _config_from(shrink_architecture(self.config.to_dict()))
                twin = self.model_class._from_config(config, dtype=torch.float32).eval()
                inputs = self.frames.image_inputs([frame], Fit())
                check_split(twin, inputs, self.frames.layout(frame, Fit()).image_inputs)
        except Unreachable as error:
            return str(error)
        except Exception as error:  # an unknown model's own code may raise anything
            failure = f'the tiny twin of {self.name} fails ({first_line(error)})'
            if self.source is None:  # it is such a twin itself
                raise UserError(f'{failure}; its Family needs a `shrink`') from error
            return f'its patches cannot be found, since {failure}'
        return None

    def _stored_dtype(self) -> torch.dtype:
        """Returns the stored matrices' dtype. `auto` would go by the config or the first tensor."""
        tensors = (tensor for _, tensor in stream_tensors(str(self.source), [{'': ''}]))
        dtypes = {each.dtype for each in tensors if each.ndim > 1 and each.is_floating_point()}
        return reduce(torch.promote_types, dtypes)

    def _from_config(self, **options: Any) -> Any:
        return self.model_class._from_config(deepcopy(self.config), dtype=torch.float32, **options)


def require_recent_transformers() -> None:
    if Version(transformers.__version__) < Version('5.18'):
        raise UserError(
            f'model.base needs transformers 5.18, and this is {transformers.__version__}; run: '
            f'{UPGRADE} (under xtuner, which pins 4.48, name the three parts instead)'
        )


def model_class_of(config: Any, name: str) -> Any:
    """Returns the model's class, or refuses a model that lacks the interface that hopmm needs."""
    kind, classes = config.model_type, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in classes:
        raise UserError(f'{name} is a {kind} model, and no vision-language model of transformers')
    model_class = classes[type(config)]
    arguments = inspect.signature(model_class.forward).parameters
    for is_unfit, reason in (
        (config.is_encoder_decoder, 'it is an encoder-decoder model'),
        (
            getattr(config, 'quantization_config', None),
            "its weights are quantized; take the plain model, and set model.llm.quantize='nf4'",
        ),
        (
            'mm_encoder_outputs' not in arguments,
            f'in transformers {transformers.__version__}, {model_class.__name__} takes no image '
            'features as mm_encoder_outputs',
        ),
        (getattr(config, 'image_token_id', None) is None, 'its config has no image_token_id'),
    ):
        if is_unfit:
            raise UserError(f'{name} cannot be a base: {reason}')
    return model_class


class BasePart(Backbone):
    """Holds the model of `base`, without the modules that `cut` removes.

    Args:
        base: The VLM to take a part of.
        cut: A function that prunes the whole model in place, and sets which parameters train.
        is_most: Whether the part is most of the model. If so, the whole model is loaded directly
            in the part's dtype.
        **options: Further arguments of `from_pretrained`.
    """

    def __init__(
        self, base: Base, cut: Callable[[Any], None], is_most: bool = False, **options: Any
    ) -> None:
        model = base.build(**options)
        cut(model)
        Pretrained.__init__(self, model, base.source)  # Backbone.__init__ would build a model
        self.base, self.cut, self.is_most, self.load_options = base, cut, is_most, options
        self._architecture = architecture_of(base.config)

    def load(self, as_stored: bool = False) -> None:
        if self.source is None or self.fingerprint is not None:
            return
        dtype = next(self.model.parameters()).dtype
        model = self.base.load(
            dtype if self.is_most and not as_stored else None, **self.load_options
        )
        self.cut(model)
        for weight in () if as_stored else model.parameters():
            # A copy, since a mapped file may change on the disk while the model runs.
            weight.data = weight.data.to(weight.dtype if self.is_most else dtype, copy=True)
        self.fingerprint = _fingerprint(w for n, w in model.named_parameters() if '.lora_' not in n)
        self.model = model.train(self.training)


def language_modules(model: Any) -> list[nn.Module]:
    decoder = model.get_decoder()
    if decoder in (model, model.base_model):
        raise UserError(f'{type(model).__name__} has no language model that transformers can name')
    return [decoder, model.get_output_embeddings()]


def keep_only(model: nn.Module, kept: Collection[nn.Module]) -> None:
    """Removes all modules and parameters outside `kept`, except the containers that hold them."""
    for name, _ in list(model.named_parameters(recurse=False)):
        setattr(model, name, None)
    for name, child in list(model.named_children()):
        if child in kept:
            continue
        if any(module in kept for module in child.modules()):
            keep_only(child, kept)
        else:
            setattr(model, name, None)


def keep_image_side(model: Any) -> None:
    """Removes the language model and any audio modules, which leaves the tower and projector."""
    language = language_modules(model)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in language or 'audio' in name:
                setattr(parent, name, None)


def graph_anchor(module: nn.Module) -> Tensor | int:
    """Returns a zero that depends on every trainable parameter.

    DDP hangs if a parameter gets no gradient, and the parameters that a base uses may depend on
    the frame.
    """
    if not torch.is_grad_enabled():
        return 0
    return 0 * sum(w[(0,) * w.ndim] for w in module.parameters() if w.requires_grad)


def _config_from(architecture: Mapping) -> Any:
    try:
        return transformers.AutoConfig.for_model(**json.loads(json.dumps(architecture)))
    except Exception as error:  # its validators raise huggingface_hub's own errors
        raise UserError(f'model.base.architecture: {first_line(error)}') from error


def _read_processor(source: str) -> Any:
    processor = read_tokenizer(source, transformers.AutoProcessor)
    if not all(getattr(processor, name, None) for name in ('image_processor', 'image_token')):
        raise UserError(f'{source} has no processor for images and text; save that beside it')
    return processor


def _fingerprint(weights: Iterator[Tensor]) -> str:
    """A hash of how often each bf16 value occurs.

    It stays the same when an export rounds the weights, or transformers renames or fuses them.
    """
    counts = torch.zeros(2**16, dtype=torch.long)
    for weight in weights:
        for values in weight.detach().reshape(-1).split(_VALUES_AT_ONCE):
            counts += values.bfloat16().view(torch.uint16).int().bincount(minlength=len(counts))
    return hashlib.sha256(counts.numpy().data).hexdigest()
