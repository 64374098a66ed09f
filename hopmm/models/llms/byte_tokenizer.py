import re
from dataclasses import astuple
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hopmm.models.llms.templates import TEMPLATES


def build_byte_tokenizer() -> Any:
    """Builds a tokenizer that needs no files: a token per byte, plus the templates' own."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    # In the templates' order, so that a new template leaves the existing ids alone.
    texts = [text for t in TEMPLATES.values() for text in astuple(t) if isinstance(text, str)]
    core.add_special_tokens(['<s>', '</s>', *re.findall(r'<[^<>]+>', ''.join(texts))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token='<s>', eos_token='</s>')
