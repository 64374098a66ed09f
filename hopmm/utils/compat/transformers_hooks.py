"""Installs the hooks behind `output_hidden_states` before `torch.compile` traces a model.

transformers 5 installs them at the first call, under a lock that causes a graph break.

Can be removed when transformers installs them as it builds the model.
"""

from contextlib import suppress

from torch import nn
from transformers import PreTrainedModel


def install_output_hooks(model: nn.Module) -> None:
    with suppress(ImportError):  # earlier versions have no such hooks
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                maybe_install_capturing_hooks(module)
