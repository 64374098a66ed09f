from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

import torch
from torch import Tensor, nn

from hopmm.errors import EngineError, UserError
from hopmm.models.llms import FRAME, LLM, HFCausalLM
from hopmm.models.llms.choices import answered_with, choose, progress_of
from hopmm.models.llms.generation import PartialAnswer
from hopmm.models.llms.packing import PADDING, pad_rows
from hopmm.models.llms.prompt import TextEncoder
from hopmm.models.pretrained.modules import Pretrained, without_parameters
from hopmm.models.pretrained.weights import find_layout
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.signature import Signature
from hopmm.models.stored_qwen3_vl import Qwen3VLLM
from hopmm.models.vlm.llm import VLMLanguageModel
from hopmm.structures import Listener, Prediction, Sample, Tokens
from hopmm.structures.sample import Prompt
from hopmm.structures.tokens import mirrored, on_host, select_masked, to_device

_TEXT_METHODS = (
    *('tokenize', 'detokenize', 'decode_prompt', 'decode_token', 'is_stop_token'),
    *('encode', 'add_words', 'full_prompts'),
)


def why_not_remote(llm: Any) -> str | None:
    """Returns the reason why vLLM cannot run this LLM, or None if it can.

    The LLM must read nothing but its prompt's embeddings, in plain causal order.
    """
    has_base = isinstance(llm, VLMLanguageModel)
    if isinstance(llm, Qwen3VLLM) or (has_base and not llm.base.family.reads_embeddings_only):
        return (
            f'a {llm.lm.model.config.model_type} model may need more than its embeddings, such as '
            '3-D position ids, DeepStack features or an image mask, and vLLM would drop those '
            'silently; if it has no fusion, run: hopmm export --format transformers'
        )
    if type(llm) not in (HFCausalLM, VLMLanguageModel):
        return f'vLLM cannot run the code of {type(llm).__name__}'
    if getattr(llm, 'quantize', None) == 'int4':
        return "vLLM does not read hopmm's 4-bit weights; export the model that they came from"
    return None


class RemoteLLM(LLM):
    """Replaces an export's LLM. It holds only the input embeddings, and vLLM runs the rest.

    Args:
        local: The export's LLM, before its weights are loaded. It still builds the prompts,
            tokenizes and detokenizes.
        engine: The client of the vLLM server.
    """

    def __init__(self, local: Any, engine: EngineClient) -> None:
        super().__init__()
        if reason := why_not_remote(local):
            raise UserError(f'--engine-url: {reason}')
        for name in _TEXT_METHODS:
            setattr(self, name, getattr(local, name))
        self.engine, self.prompts, self.width = engine, local.prompts, local.width
        signature = Signature.read(local.lm.source)
        self.lm = _load_embeddings(local.lm, getattr(torch, signature.dtype))
        # The signature identifies the absent weights in the fingerprints of stored answers.
        self.lm.register_buffer('probe', torch.tensor(signature.log_probs))
        (positions,) = engine.run(engine.connect())
        self.max_length = min(filter(None, (local.max_length, positions)), default=None)
        self._check_engine(signature)

    @property
    def prompt_encoder(self) -> TextEncoder:
        return self.prompts

    def embed_texts(self, texts: Sequence[str]) -> Tokens:
        ids = pad_rows([self.tokenize(text) for text in texts])
        values = self._embed_ids(ids)
        return Tokens(values, mirrored(ids != PADDING, values.device))

    def embed(self, samples: Sequence[Sample], visual: Tokens) -> dict[str, Any]:
        raise UserError('`embed` is for a model that is loaded without an engine_url')

    def embed_prompts(
        self, samples: Sequence[Sample], visual: Tokens, max_new_tokens: int
    ) -> Sequence[Tensor]:
        """Returns each prompt's `(T, D)` embeddings on the CPU, with its frames spliced in."""
        prompts = self.full_prompts(samples, visual, with_answer=False)
        if any(sample.choices for sample in samples):  # a thinking model chooses without reasoning
            closed = self.full_prompts([answered_with(s, '') for s in samples], visual, True)
            rows = zip(samples, closed, prompts, strict=True)
            prompts = [own if sample.choices else other for sample, own, other in rows]
        for sample, prompt in zip(samples, prompts, strict=True):
            longest = max(self._ids_of_choices(sample), key=len, default=[])
            self.check_length(sample, Prompt(prompt.ids, longest), 0 if longest else max_new_tokens)
        ids = torch.tensor([token for prompt in prompts for token in prompt.ids])
        embeddings = self._embed_ids(ids)
        frames = select_masked(visual.values, on_host(visual.mask))
        embeddings[ids == FRAME] = frames.to(embeddings.dtype)
        return embeddings.cpu().split([len(prompt.ids) for prompt in prompts])

    @torch.no_grad()
    def generate(
        self,
        samples: Sequence[Sample],
        visual: Tokens,
        max_new_tokens: int,
        listener: Listener | None = None,
    ) -> list[Prediction]:
        pairs = zip(samples, self.embed_prompts(samples, visual, max_new_tokens), strict=True)
        return self.engine.run(
            *(self.answer(*pair, max_new_tokens, listener, row) for row, pair in enumerate(pairs))
        )

    @torch.no_grad()
    def score_choices(self, samples: Sequence[Sample], visual: Tokens) -> list[list[float]]:
        return self.engine.run(*map(self._score, samples, self.embed_prompts(samples, visual, 0)))

    async def answer(
        self,
        sample: Sample,
        prompt: Tensor,
        max_new_tokens: int,
        listener: Listener | None = None,
        index: int = 0,
    ) -> Prediction:
        """Answers one sample from its `embed_prompts` tensor, without waiting for the others."""
        if sample.choices:
            chosen = choose(sample, await self._score(sample, prompt))
            if listener:
                listener(index, progress_of(self, sample, chosen, len(prompt)))
            return chosen
        answer = PartialAnswer(self, sample, len(prompt), max_new_tokens, listener, index)
        stops, top = self.prompts.stop_ids, sample.top_logprobs or 0
        stream = self.engine.generate(prompt, max_new_tokens, stops, sample.sampling, top)
        async with aclosing(stream):
            async for token in stream:
                if not answer.add(token.id, token.log_prob, Counter(token.others).most_common(top)):
                    return answer.prediction
        raise EngineError(self.engine.url, 'ended an answer early')

    def compile_step(self, options: Mapping[str, Any]) -> None:
        """Does nothing, since the engine does its own compiling."""

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Does nothing, since the embeddings must keep the engine's dtype."""

    async def _score(self, sample: Sample, prompt: Tensor) -> list[float]:
        """Scores the choices with one request for each distinct prefix of a choice.

        The engine's prefix cache saves it from running the prompt again.
        """
        choices, following = self._ids_of_choices(sample), defaultdict[tuple, set[int]](set)
        for ids in choices:
            for position, token in enumerate(ids):
                following[tuple(ids[:position])].add(token)
        log_probs = {}
        for prefix, tokens in following.items():
            begun = self._embed_ids(torch.tensor(prefix, dtype=torch.long)).cpu()
            found = await self.engine.next_log_probs(torch.cat([prompt, begun]), sorted(tokens))
            log_probs[prefix] = dict(zip(sorted(tokens), found, strict=True))
        return [sum(log_probs[tuple(ids[:n])][t] for n, t in enumerate(ids)) for ids in choices]

    def _ids_of_choices(self, sample: Sample) -> list[list[int]]:
        return [self.encode(answered_with(sample, each), True).answer for each in sample.choices]

    def _embed_ids(self, ids: Tensor) -> Tensor:
        """Embeds ids that are on the host. `PADDING` and `FRAME` get token 0's embedding."""
        return self.lm(to_device(ids.clamp(min=0), self.lm.model.weight.device))

    def _check_engine(self, signature: Signature) -> None:
        prompts = (self._embed_ids(torch.tensor(ids)) for ids in signature.prefixes)
        found = self.engine.run(*map(self.engine.next_log_probs, prompts, signature.tokens))
        if not (distance := signature.distance(found)) <= signature.tolerance:
            raise EngineError(
                self.engine.url,
                f'does not hold this model (its log-probabilities are {distance:.1%} off, and may '
                f'be {signature.tolerance:.1%})',
                f'run: vllm serve {self.lm.source} --enable-prompt-embeds '
                f'--dtype {signature.dtype}',
            )


def _load_embeddings(lm: Any, dtype: torch.dtype) -> Pretrained:
    """Loads only the input embeddings, into the model's own layer since some scale the output."""
    with without_parameters():
        whole = type(lm.model)(lm.model.config)
    layer = whole.get_input_embeddings()
    layer.weight = nn.Parameter(torch.empty(layer.weight.shape, dtype=dtype), requires_grad=False)
    # In a VLM's files, the layer's key may have another prefix.
    name = next(name for name, module in whole.named_modules() if module is layer).split('.')[-1]
    keys, _ = find_layout(lm.source, [{'': ''}])
    key = next((key for key in keys if f'.{key}'.endswith(f'.{name}.weight')), name)
    embeddings = Pretrained(layer, lm.source, [{key.removesuffix('weight'): ''}])
    embeddings.load()
    return embeddings
