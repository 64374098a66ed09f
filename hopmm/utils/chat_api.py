"""A client of an OpenAI-compatible chat API, which sends each key to its own address alone."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hopmm.errors import ServerError, UserError, import_extra
from hopmm.utils.urls import checked_url, read_key

SPECIAL_TOKEN_START = re.compile(r'<(?=[^\s<>,]+>)|\[(?=/?[A-Za-z_]+\])')
"""The first character of what a server's tokenizer may take for a special token: <|im_end|>, </s>,
[INST]. DriveLM's <c1,CAM_FRONT,...> has commas, and is not matched."""

_OPENAI = ('https://api.openai.com/', 'https://api.openai.com:443/')
_PLAIN_HEADERS = (
    *('host', 'accept', 'accept-encoding', 'content-type', 'content-length', 'user-agent'),
    'x-stainless-raw-response',  # the openai client reads this one back
)
_BAD_REQUEST = (400, 413, 422)
_RETRIES = 5
_SHORTEST_KEY = 6


def key_variable_of(role: str) -> str:
    return f'HOPMM_{role.upper()}_API_KEY'


class ChatAPI:
    """The key is `$OPENAI_API_KEY` for `https://api.openai.com`, and else `$HOPMM_ROLE_API_KEY`.

    Args:
        url: The API's base URL, such as `http://127.0.0.1:8000/v1`.
        role: `judge` or `endpoint`. It also names the extra and the flags.
        timeout: How many seconds to wait for a reply.
    """

    def __init__(self, url: str, role: str, timeout: float) -> None:
        self.url, self.role = checked_url(url, role, key_variable_of(role)), role
        self._openai = import_extra('openai', role, f'the {role}')
        self.is_openai = f'{self.url.lower()}/'.startswith(_OPENAI)
        self._key_variable = 'OPENAI_API_KEY' if self.is_openai else key_variable_of(role)
        self._key = read_key(self._key_variable)
        hooks = {'request': [] if self.is_openai else [self._keep_plain_headers]}
        self._client = self._openai.OpenAI(
            base_url=self.url,
            api_key=self._key or 'none',
            max_retries=_RETRIES,
            timeout=timeout,
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )
        self._refused: set[str] = set()

    def list_models(self) -> dict[str, dict[str, Any]]:
        """Returns each model's card by its name. Not every server lists its models."""
        try:
            response = self._client.with_options(max_retries=1).models.with_raw_response.list()
        except (self._openai.APIConnectionError, self._openai.AuthenticationError) as error:
            raise ServerError(self._describe(error)) from None
        except self._openai.APIStatusError:
            return {}
        with suppress(LookupError, TypeError, ValueError):
            return {card['id']: card for card in response.http_response.json()['data']}
        return {}

    def complete(self, optional: Mapping[str, Mapping[str, Any]], **request: Any) -> Any:
        """Returns the raw response. A fault of the server is a `ServerError`.

        `optional` has further arguments, by the word with which a server may refuse them. They are
        then left out, as a reasoning model needs for `temperature`.
        """
        offered = [word for word in optional if word not in self._refused]
        options = {name: value for word in offered for name, value in optional[word].items()}
        try:
            return self._client.chat.completions.with_raw_response.create(**request, **options)
        except self._openai.APIError as error:
            status = getattr(error, 'status_code', None)
            named = [word for word in offered if word in (error.param or error.message).lower()]
            if named and status in (*_BAD_REQUEST, 403):
                self._refused.update(named)
                return self.complete(optional, **request)
            kind = UserError if status in _BAD_REQUEST else ServerError
            raise kind(self._describe(error)) from None

    def without_key(self, text: str) -> str:
        is_secret = len(self._key) >= _SHORTEST_KEY  # and not a placeholder, such as 1 or none
        return text.replace(self._key, f'${self._key_variable}') if is_secret else text

    def _keep_plain_headers(self, request: Any) -> None:
        """Drops what the client takes from `$OPENAI_*`: organisation, project, keys and headers."""
        for name in set(request.headers).difference(_PLAIN_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers['Authorization'] = f'Bearer {self._key}'

    def _describe(self, error: Any) -> str:
        server = f'the {self.role} at {self.url}'
        cause = self.without_key(' '.join(str(error.__cause__ or error).split()))
        if isinstance(error, self._openai.APIConnectionError):
            return f'cannot reach {server} ({cause:.200})'
        remedy = {
            **dict.fromkeys(
                range(300, 400), '; no redirect is followed, so give the final address'
            ),
            401: f'; set {self._key_variable}',
            404: "; check the model's name, and that the address ends as its API's does, as in /v1",
            429: f'; try fewer --{self.role}-workers',
        }.get(error.status_code, '')
        body = self.without_key(' '.join(error.response.text.split()))
        return f'{server} answered {error.status_code} ({body:.300}){remedy}'
