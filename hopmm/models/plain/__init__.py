"""A model without a fusion as a plain VLM of transformers, which needs no hopmm."""

from hopmm.models.plain.messages import chat_messages
from hopmm.models.plain.writing import check_plain, write_plain

__all__ = ['chat_messages', 'check_plain', 'write_plain']
