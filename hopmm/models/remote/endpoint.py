"""A VLM behind an OpenAI-compatible API, to which hopmm sends chat messages."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from hopmm.errors import ServerError, UserError, require_positive_int, some_of
from hopmm.models.remote.log_probs import END_OF_REASONING, choice_in, choice_probabilities
from hopmm.readers.choices import standard_form
from hopmm.structures import Prediction, TokenLogProb
from hopmm.utils.chat_api import ChatAPI
from hopmm.utils.limits import ENDPOINT_WORKERS

_TIMEOUT_SECONDS = 600
_TOP_LOGPROBS = 20  # the most that OpenAI and vLLM give


class Endpoint:
    """Connects to the server, and reads its list of models.

    Args:
        url: The API's base URL, such as `http://127.0.0.1:8000/v1`.
        model: The model's name there. It may be left out if the server lists only one.
        workers: The number of concurrent requests.
    """

    def __init__(self, url: str, model: str | None = None, workers: int | None = None) -> None:
        self.workers = ENDPOINT_WORKERS if workers is None else workers
        require_positive_int('--endpoint-workers', self.workers)
        self.batch_size = 2 * self.workers  # so that few workers idle at a batch's end
        self.api, self.given_name = ChatAPI(url, 'endpoint', _TIMEOUT_SECONDS), model
        self.cards = self.api.list_models()

    @classmethod
    def at(cls, url: str | None, model: str | None, workers: int | None) -> 'Endpoint | None':
        if url is None and (model, workers) != (None, None):
            raise UserError('--endpoint-model and --endpoint-workers go with --endpoint')
        return None if url is None else cls(url, model, workers)

    @property
    def name(self) -> str:
        if self.given_name or len(self.cards) == 1:
            return self.given_name or next(iter(self.cards))
        listed = some_of(self.cards, 8) or 'no models, so check that the address ends as in /v1'
        raise UserError(f'name the model with --endpoint-model; {self.api.url} lists {listed}')

    @property
    def card(self) -> Mapping[str, Any]:
        return self.cards.get(self.name, {})

    @property
    def server(self) -> str | None:
        """`vllm` or `hopmm` for those two, which take more than OpenAI's arguments."""
        owner = self.card.get('owned_by')
        return owner if owner in ('vllm', 'hopmm') else None

    @property
    def identity(self) -> tuple[str, str]:
        """A card's `root` names the weights, so such a model may move to another address."""
        return self.name, (self.server and self.card.get('root')) or self.api.url

    def ask(
        self,
        messages: Sequence[Mapping[str, Any]],
        choices: Sequence[str],
        max_new_tokens: int,
        extra_body: Mapping[str, Any],
    ) -> Prediction:
        """Asks one question. `messages` are in transformers' layout, with PIL images."""
        if choices and self.server:
            # Some models begin with a space. Without it they would spell a word from odd tokens.
            openings = ('', ' ') if self.server == 'vllm' else ('',)
            allowed = [opening + standard_form(each) for opening in openings for each in choices]
            extra_body = {**extra_body, 'structured_outputs': {'choice': allowed}}
        log_probs = {'logprobs': True} | ({'top_logprobs': _TOP_LOGPROBS} if choices else {})
        length_key = 'max_completion_tokens' if self.api.is_openai else 'max_tokens'
        response = self.api.complete(
            {'temperature': {'temperature': 0}, 'logprobs': log_probs},
            model=self.name,
            messages=[{**each, 'content': list(map(_part, each['content']))} for each in messages],
            extra_body=extra_body,
            **{length_key: max_new_tokens},
        )
        try:
            text, ending, tokens = _read_reply(response.parse().choices[0])
        except (AttributeError, LookupError, TypeError, ValueError):
            reply = self.api.without_key(response.text)
            raise ServerError(f'{self.api.url} gave no chat completion: {reply!r:.200}') from None
        if ending not in ('stop', 'length'):
            raise UserError(f'the endpoint ended its answer with {ending!r:.40}')
        if not choices:
            log_prob = sum(token.log_prob for token in tokens) if tokens else None
            return Prediction(text, log_prob, ending)
        if not (chosen := choice_in(text, choices)):
            if ending == 'length':
                raise UserError('the answer was cut before any choice; raise --max-new-tokens')
            return Prediction(text, None, 'stop')
        if not (shares := choice_probabilities(tokens, choices)):
            return Prediction(chosen, None, 'stop')
        best = max(shares, key=shares.__getitem__)
        return Prediction(best, math.log(shares[best]), 'stop', shares)


def _read_reply(reply: Any) -> tuple[str, str, list[TokenLogProb]]:
    text = str(reply.message.content or '').rpartition(END_OF_REASONING)[2].strip()
    tokens = [
        TokenLogProb(t.token, t.logprob, [(o.token, o.logprob) for o in t.top_logprobs or ()])
        for t in (reply.logprobs and reply.logprobs.content) or ()
    ]
    return text, 'stop' if reply.finish_reason in (None, 'eos') else reply.finish_reason, tokens


def _part(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part['type'] == 'text':
        return part
    kind = part['type']
    frames = ','.join(map(_base64_jpeg, part[kind] if kind == 'video' else [part[kind]]))
    return {'type': f'{kind}_url', f'{kind}_url': {'url': f'data:{kind}/jpeg;base64,{frames}'}}


def _base64_jpeg(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), 'JPEG', quality=95, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()
