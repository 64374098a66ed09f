"""LoRA, QLoRA, recomputation and the attention kernel."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hopmm import HoPInferencer, UserError
from hopmm.apis import runs
from hopmm.engine import HoPRunner
from hopmm.models.checkpoints.peft_folder import load_peft_folder
from hopmm.models.tiny import shrink
from tests.helpers import (
    SMALL_PARTS,
    build,
    logged,
    mixed_batch,
    needs_lora,
    tiny_config,
    tiny_model,
)

LORA = dict(r=4, lora_alpha=8)


@pytest.fixture(scope='module')
def llm_folder(tmp_path_factory):
    folder, cfg = tmp_path_factory.mktemp('llm'), shrink(SMALL_PARTS)
    cfg['llm']['architecture'].update(hidden_size=64, intermediate_size=128)  # whole nf4 blocks
    llm = build(cfg).llm
    llm.lm.model.save_pretrained(folder)
    llm.tokenizer.save_pretrained(folder)
    return folder


def config(table, work_dir, llm_folder, options=None, **llm):
    cfg = tiny_config(table, work_dir, {'optim_wrapper.optimizer.lr': 3e-3, **(options or {})})
    cfg.model.llm = dict(type='HFCausalLM', pretrained=str(llm_folder), **llm)
    return cfg


@pytest.mark.parametrize('freeze', [False, True])
@pytest.mark.parametrize('saving', [{'recompute': True}, {'attention': 'eager'}], ids=str)
def test_a_saving_changes_no_gradient(saving, freeze):
    gradients, calls = [], []
    for options in ({}, saving):
        model = tiny_model(llm=dict(SMALL_PARTS['llm'], freeze=freeze, **options)).train()
        model.llm.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        model(mixed_batch(), mode='loss')['loss'].backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert len(calls) == 2 + ('recompute' in saving)


def test_the_attention_kernel_survives_loading_and_a_wrong_one_is_named(llm_folder):
    cfg = shrink(SMALL_PARTS)
    cfg['llm'] = dict(type='HFCausalLM', pretrained=str(llm_folder), attention='eager')
    assert build(cfg).llm.lm.model.config._attn_implementation == 'eager'
    cfg['llm']['attention'] = 'fast'
    with pytest.raises(UserError, match=r'model\.llm: .*fast'):
        build(cfg)


@needs_lora
@pytest.mark.parametrize('precision', ['fp32', 'bf16'])
@pytest.mark.parametrize('quantize', [None, 'nf4'])
def test_lora_trains_validates_trains_and_stores_only_itself(
    toy_table, tmp_path, llm_folder, quantize, precision, monkeypatch
):
    monkeypatch.setattr('bitsandbytes.nn.modules.has_avx512bf16', lambda: True, raising=False)
    options = {
        'train_cfg.max_epochs': 2,
        'precision': precision,
        'val_dataloader.dataset.indices': 2,
    }
    cfg = config(
        toy_table, tmp_path, llm_folder, options, lora=LORA, quantize=quantize, recompute=True
    )
    runner = HoPRunner.from_cfg(cfg)
    runner.train()
    assert logged(tmp_path)[-1] < logged(tmp_path)[0] and len(logged(tmp_path, 'accuracy')) == 2
    stored = {
        n: t for n, t in load_file(tmp_path / 'iter_4/model.safetensors').items() if 'llm' in n
    }
    assert len(stored) == 2 * 7 * 2  # layers, linears in each, A and B
    assert all('.lora_' in n and t.dtype == torch.float32 and t.any() for n, t in stored.items())
    packed = runner.model.llm.layers[0].mlp.up_proj.base_layer.weight
    assert (packed.dtype == torch.uint8) == bool(quantize)
    loaded = HoPInferencer(tmp_path).model
    assert_close(loaded(mixed_batch()), runner.model.eval()(mixed_batch()))


@needs_lora
def test_a_lora_starts_from_a_checkpoint_and_keeps_its_weights(toy_table, tmp_path, llm_folder):
    whole = runs.train(config(toy_table, tmp_path / 'whole', llm_folder, {'val_cfg': None}))
    options = {'val_cfg': None, 'load_from': str(whole), 'optim_wrapper.optimizer.lr': 0.0}
    lora = runs.train(config(toy_table, tmp_path / 'lora', llm_folder, options, lora=LORA))
    assert_close(
        HoPInferencer(lora).model(mixed_batch()), HoPInferencer(whole).model(mixed_batch())
    )


@needs_lora
def test_load_from_takes_pefts_own_folder(toy_table, tmp_path, llm_folder):
    import peft

    settings = peft.LoraConfig(**LORA, target_modules='all-linear', init_lora_weights=False)
    peer = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llm_folder), settings)
    peer.save_pretrained(tmp_path / 'peft')
    options = {
        'val_cfg': None,
        'load_from': str(tmp_path / 'peft'),
        'optim_wrapper.optimizer.lr': 0.0,
    }
    model = HoPInferencer(
        runs.train(config(toy_table, tmp_path / 'a', llm_folder, options, lora=LORA))
    ).model
    ids = torch.arange(9)[None]
    assert_close(model.llm.lm(input_ids=ids).logits, peer(input_ids=ids).logits)
    with pytest.raises(UserError, match=r"set model\.llm\.lora=\{'r': 4, 'lora_alpha': 8"):
        runs.train(
            config(toy_table, tmp_path / 'b', llm_folder, options, lora={**LORA, 'lora_alpha': 1})
        )


def with_llm(llm_folder, **llm):
    cfg = shrink(dict(SMALL_PARTS, hints=None, fusion=None))
    return build(cfg | {'llm': dict(type='HFCausalLM', pretrained=str(llm_folder), **llm)})


def save_with_peft(lm, folder, **settings):
    import peft

    settings = {**LORA, 'target_modules': 'all-linear', **settings}
    peer = peft.get_peft_model(lm, peft.LoraConfig(**settings))
    for weight in peer.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    peer.save_pretrained(folder)
    return peer.eval()


@needs_lora
def test_a_dora_loads_with_its_magnitudes(tmp_path, llm_folder):
    peer = save_with_peft(AutoModelForCausalLM.from_pretrained(llm_folder), tmp_path, use_dora=True)
    model, ids = with_llm(llm_folder, lora=dict(LORA, use_dora=True)), torch.arange(9)[None]
    load_peft_folder(str(tmp_path), model)
    assert_close(model.llm.lm(input_ids=ids).logits, peer(input_ids=ids).logits)


@needs_lora
def test_a_lora_that_does_not_fit_is_named_and_changes_nothing(tmp_path, llm_folder):
    save_with_peft(AutoModelForCausalLM.from_pretrained(llm_folder), tmp_path)
    file, model = tmp_path / 'adapter_model.safetensors', with_llm(llm_folder, lora=LORA)
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    before = {name: tensor.clone() for name, tensor in model.llm.state_dict().items()}
    last = 'base_model.model.model.layers.1.mlp.up_proj.lora_B.weight'
    for fault, tensors in {
        'it lacks layers.1.mlp.up_proj': {n: t for n, t in stored.items() if n != last},
        'no place for layers.2': stored | {last.replace('.1.', '.2.'): torch.ones(1)},
        'another shape in layers.1.mlp.up_proj': stored | {last: torch.ones(3, 4)},
    }.items():
        save_file(tensors, file)
        with pytest.raises(UserError, match=fault):
            load_peft_folder(str(tmp_path), model)
    file.unlink()
    with pytest.raises(UserError, match='cannot read the LoRA'):
        load_peft_folder(str(tmp_path), model)
    assert_close(model.llm.state_dict(), before, rtol=0, atol=0)


@needs_lora
def test_nf4_gives_the_logits_of_transformers_own_quantization(llm_folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')
    peer = AutoModelForCausalLM.from_pretrained(
        llm_folder, quantization_config=settings, device_map='cpu'
    )
    for layer in peer.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
    model, ids = with_llm(llm_folder, freeze=True, quantize='nf4'), torch.arange(9)[None]
    assert_close(model.llm.lm(input_ids=ids).logits, peer(input_ids=ids).logits)
