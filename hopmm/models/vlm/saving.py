"""Reassembles a base's three parts, and saves them in transformers' own format."""

from pathlib import Path
from typing import Any

from hopmm.models.llms.int4 import Int4Linear, save_int4
from hopmm.models.llms.lora import make_plain
from hopmm.models.vlm.tower import Tower
from hopmm.utils.compat.transformers_logs import quiet_transformers


def save_base(folder: Path, encoder: Any, adapter: Any, llm: Any) -> None:
    """Saves the whole VLM, with its trained weights and processor. LoRAs are merged in place."""
    base, tower, lm = llm.base, encoder.tower.model, llm.lm.model
    make_plain(tower)
    make_plain(lm)
    weights = tower.state_dict()
    if base.is_split:
        # The adapter also has the tower's embeddings, but only the encoder's copy can train.
        own = set(Tower.of(tower).own_parameters())
        weights |= adapter.projector.model.state_dict()
        weights |= {name: weight for name, weight in tower.named_parameters() if weight in own}
    whole = base.load() if base.source else base.build()  # includes any other modalities
    whole.load_state_dict(weights | lm.state_dict(), strict=False, assign=True)
    whole.to(lm.dtype).tie_weights()
    whole.generation_config.eos_token_id = sorted(llm.prompts.stop_ids)
    with quiet_transformers():
        if llm.quantize == 'int4':
            for name, layer in lm.named_modules():
                if isinstance(layer, Int4Linear):
                    whole.set_submodule(name, layer)
            save_int4(whole, folder)
        else:
            whole.save_pretrained(folder, max_shard_size='5GB')
        base.processor.save_pretrained(folder)
