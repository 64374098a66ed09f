import os
from urllib.parse import urlsplit

from hopmm.errors import UserError


def checked_url(url: str, owner: str, key_variable: str) -> str:
    """Validates a server's URL. It appears in logs and saved configs, so it must hold no secret."""
    try:
        parts = urlsplit(url := str(url))
        is_valid = parts.scheme in ('http', 'https') and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or '@' in parts.netloc or set(url) & set('?#'):
        raise UserError(
            f"the {owner}'s address must look like http://127.0.0.1:8000/v1, with no password and "
            f'no query; a key goes in {key_variable}'
        )
    return url.rstrip('/')


def read_key(variable: str) -> str:
    """Returns the API key in an environment variable, or an empty string."""
    key = os.environ.get(variable, '').strip()
    if not (key.isascii() and key.isprintable()):  # an HTTP library's own error might quote it
        raise UserError(f'{variable} has a character that no key has; copy the key again')
    return key
