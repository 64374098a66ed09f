# Do hints help SmolVLM-256M on both CamVid sets? This uses the test split, so do not tune on it.
# Use projects/controls/camvid2-held-out.py for that.
_SCENE = 'hop-scene_smolvlm-256m_camvid2'
_BASELINE = 'smolvlm-256m_camvid2'
# Train for as many steps as on the full set. All seeds share one subset, as they share one teacher.
_QUARTER = dict(
    train_dataloader=dict(dataset=dict(share=0.25, share_seed=0)), train_cfg=dict(max_iters=355))
_ITS_TEACHER = dict(segmenter=dict(pretrained='work_dirs/segmenter_dinov2-small_camvid-25pct'))
_WORDING_1 = dict(model=dict(hints=dict(scene=dict(wording=1))))

seeds = [0, 1, 2, 3, 4]
apart = dict(table=['qa_test', 'qa2_test'], drive='Seq05VD')  # training has not seen Seq05VD
keep_checkpoints = False
# Every answer is generated, as CamVid-QA has no choices.
common = dict(model=dict(list_choices=False), test_cfg=dict(choices=False))

variants = {
    'Baseline': dict(config=_BASELINE, curve='Baseline'),
    'SceneWords': dict(_WORDING_1, config=_SCENE, curve='SceneWords'),
    'SceneWords, 25%': dict(
        _QUARTER,
        config=_SCENE,
        curve='SceneWords',
        model=dict(hints=dict(scene=dict(wording=1, sources=_ITS_TEACHER)))),
    'SceneWords, DETR alone': dict(_WORDING_1, config='hop-scene-detr_smolvlm-256m_camvid2'),
    'HoP': dict(config='hop_smolvlm-256m_camvid2', seeds=[0, 1, 2]),
}
