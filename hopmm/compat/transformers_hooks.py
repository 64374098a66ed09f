"""transformers 5 installs the hooks behind `output_hidden_states` in a model's first call, under a
lock that breaks `torch.compile`'s graph.

Can go when it installs them as the model is built.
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
