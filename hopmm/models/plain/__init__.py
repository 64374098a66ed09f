"""Exports a model without a fusion as a plain transformers VLM, which runs without hopmm."""

from hopmm.models.plain.card import write_card
from hopmm.models.plain.messages import chat_messages
from hopmm.models.plain.writing import check_plain, write_plain

__all__ = ['chat_messages', 'check_plain', 'write_card', 'write_plain']
