# The paper's main table. A-MoF and QA-ViT are in projects/, so run this from a checkout.
_PLUGINS = '../../projects/'


def _paper(lingo_judge, bleu_4, meteor, cider):
    return dict(lingo_judge=lingo_judge, bleu_4=bleu_4, meteor=meteor, cider=cider)


processes = 8
seeds = [0, 1, 2]

variants = {
    'LLaVA-1.5': dict(config='llava-1.5-7b_lingoqa', paper=_paper(63.2, 14.1, 19.3, 63.7)),
    'DINOv2 in place of CLIP': dict(
        config='dinov2_llava-1.5-7b_lingoqa', paper=_paper(62.8, 14.7, 19.3, 68.3)),
    'A-MoF': dict(
        config=_PLUGINS + 'a_mof/configs/a-mof_llava-1.5-7b_lingoqa.py',
        paper=_paper(64.2, 14.5, 19.1, 64.7)),
    'QA-ViT': dict(
        config=_PLUGINS + 'qa_vit/configs/qa-vit_llava-1.5-7b_lingoqa.py',
        paper=_paper(63.6, 14.6, 19.0, 65.9)),
    'Efficient HoP': dict(
        config='efficient-hop_llava-1.5-7b_lingoqa', paper=_paper(66.8, 15.2, 20.0, 66.2)),
    'HoP': dict(config='hop_llava-1.5-7b_lingoqa', paper=_paper(67.8, 15.8, 20.3, 70.9)),
}
