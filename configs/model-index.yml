# What `hopmm list` shows.
StartingPoints:
  Fine-tune on a table of questions: [hop-scene_custom, hop_custom, custom]
  Start from annotated frames, with no questions: [efficient-hop-scene_custom]
  Train a current VLM on a benchmark: [hop-scene_qwen3-vl-2b_lingoqa, hop-scene_qwen3-vl-2b_drivelm]
  Follow the paper: [hop_llava-1.5-7b_lingoqa, hop_llava-1.5-7b_drama, hop_llava-1.5-7b_bddx, efficient-hop_llava-1.5-7b_lingoqa]
  Train a small model on a CPU: [hop_smolvlm-256m_camvid, smolvlm-256m_camvid]

# Every config that works by name. `PaperScores` are those that the paper reports, not hopmm's.
Models:
  - Name: smolvlm-256m_camvid
    Config: baselines/smolvlm-256m_camvid.py
    Description: SmolVLM-256M without hints, on CamVid-QA
  - Name: llava-1.5-7b_lingoqa
    Config: baselines/llava-1.5-7b_lingoqa.py
    Description: LLaVA-1.5-7B without hints, on LingoQA
    PaperScores: {Lingo-Judge: 63.2}
  - Name: llava-1.5-7b_drama
    Config: baselines/llava-1.5-7b_drama.py
    Description: LLaVA-1.5-7B without hints, on DRAMA
    PaperScores: {BLEU-4: 56.1}
  - Name: llava-1.5-7b_bddx
    Config: baselines/llava-1.5-7b_bddx.py
    Description: LLaVA-1.5-7B without hints, on BDD-X
    PaperScores: {CIDEr: 96.51}
  - Name: qwen3-vl-2b_lingoqa
    Config: baselines/qwen3-vl-2b_lingoqa.py
    Description: Qwen3-VL-2B without hints, on LingoQA
  - Name: qwen3-vl-2b_drivelm
    Config: baselines/qwen3-vl-2b_drivelm.py
    Description: Qwen3-VL-2B without hints, on DriveLM
  - Name: smolvlm-256m_drivelm-sample
    Config: baselines/smolvlm-256m_drivelm-sample.py
    Description: SmolVLM-256M, five steps on DriveLM's sample, to rehearse a submission
  - Name: smolvlm-500m_lingoqa
    Config: baselines/smolvlm-500m_lingoqa.py
    Description: SmolVLM-500M without hints, on LingoQA
  - Name: smolvlm2-2.2b_lingoqa
    Config: baselines/smolvlm2-2.2b_lingoqa.py
    Description: SmolVLM2-2.2B without hints, on LingoQA
  - Name: qwen2.5-3b_lingoqa
    Config: baselines/qwen2.5-3b_lingoqa.py
    Description: CLIP and Qwen2.5-3B without hints, on LingoQA
  - Name: qwen2-0.5b_lingoqa
    Config: baselines/qwen2-0.5b_lingoqa.py
    Description: CLIP and Qwen2-0.5B without hints, on LingoQA
  - Name: dinov2_llava-1.5-7b_lingoqa
    Config: baselines/dinov2_llava-1.5-7b_lingoqa.py
    Description: LLaVA-1.5-7B with DINOv2 in place of CLIP, on LingoQA
    PaperScores: {Lingo-Judge: 62.8}
  - Name: custom
    Config: baselines/custom.py
    Description: Any VLM with LoRA and without hints, on your own table
  - Name: lora_qwen3-vl-2b_custom
    Config: baselines/lora_qwen3-vl-2b_custom.py
    Description: Qwen3-VL-2B with LoRA and without hints, on your own table, for one 24 GB card
  - Name: hop_smolvlm-256m_camvid
    Config: hop/hop_smolvlm-256m_camvid.py
    Description: HoP on SmolVLM-256M with small teachers, on CamVid-QA
  - Name: hop_llava-1.5-7b_lingoqa
    Config: hop/hop_llava-1.5-7b_lingoqa.py
    Description: HoP on LLaVA-1.5-7B, on LingoQA
    PaperScores: {Lingo-Judge: 67.8}
  - Name: hop_llava-1.5-7b_drama
    Config: hop/hop_llava-1.5-7b_drama.py
    Description: HoP on LLaVA-1.5-7B, on DRAMA
    PaperScores: {BLEU-4: 56.3}
  - Name: hop_llava-1.5-7b_bddx
    Config: hop/hop_llava-1.5-7b_bddx.py
    Description: HoP on LLaVA-1.5-7B, on BDD-X
    PaperScores: {CIDEr: 102.2}
  - Name: hop_qwen3-vl-2b_lingoqa
    Config: hop/hop_qwen3-vl-2b_lingoqa.py
    Description: HoP on Qwen3-VL-2B, on LingoQA
  - Name: hop_qwen3-vl-2b_drivelm
    Config: hop/hop_qwen3-vl-2b_drivelm.py
    Description: HoP on Qwen3-VL-2B, on DriveLM
  - Name: hop_smolvlm-500m_lingoqa
    Config: hop/hop_smolvlm-500m_lingoqa.py
    Description: HoP on SmolVLM-500M, on LingoQA
  - Name: hop_smolvlm2-2.2b_lingoqa
    Config: hop/hop_smolvlm2-2.2b_lingoqa.py
    Description: HoP on SmolVLM2-2.2B, on LingoQA
  - Name: hop_custom
    Config: hop/hop_custom.py
    Description: HoP on any VLM with LoRA, on your own table
  - Name: hop-lora_qwen3-vl-2b_custom
    Config: hop/hop-lora_qwen3-vl-2b_custom.py
    Description: HoP on Qwen3-VL-2B with LoRA, on your own table, for one 24 GB card
  - Name: hop-qlora_llava-1.5-7b_lingoqa
    Config: hop/hop-qlora_llava-1.5-7b_lingoqa.py
    Description: HoP on LLaVA-1.5-7B with QLoRA, on LingoQA, for one 24 GB card
  - Name: efficient-hop_llava-1.5-7b_lingoqa
    Config: efficient_hop/efficient-hop_llava-1.5-7b_lingoqa.py
    Description: Efficient HoP on LLaVA-1.5-7B, on LingoQA
    PaperScores: {Lingo-Judge: 66.8}
  - Name: efficient-hop_llava-1.5-7b_drama
    Config: efficient_hop/efficient-hop_llava-1.5-7b_drama.py
    Description: Efficient HoP on LLaVA-1.5-7B, on DRAMA
    PaperScores: {BLEU-4: 56.2}
  - Name: efficient-hop_llava-1.5-7b_bddx
    Config: efficient_hop/efficient-hop_llava-1.5-7b_bddx.py
    Description: Efficient HoP on LLaVA-1.5-7B, on BDD-X
    PaperScores: {CIDEr: 99.8}
  - Name: efficient-hop_qwen2.5-3b_lingoqa
    Config: efficient_hop/efficient-hop_qwen2.5-3b_lingoqa.py
    Description: Efficient HoP on Qwen2.5-3B, on LingoQA
    PaperScores: {Lingo-Judge: 64.6}
  - Name: efficient-hop_qwen2-0.5b_lingoqa
    Config: efficient_hop/efficient-hop_qwen2-0.5b_lingoqa.py
    Description: Efficient HoP on Qwen2-0.5B, on LingoQA
    PaperScores: {Lingo-Judge: 57.6}
  - Name: affinity_smolvlm-256m_camvid
    Config: efficient_hop/affinity_smolvlm-256m_camvid.py
    Description: "Stage 1: DINOv2-small distilled onto SmolVLM's encoder, on CamVid"
  - Name: semantic_smolvlm-256m_camvid
    Config: efficient_hop/semantic_smolvlm-256m_camvid.py
    Description: "Stage 2: a slim Mask2Former head on SmolVLM's encoder, on CamVid"
  - Name: efficient-hop_smolvlm-256m_camvid
    Config: efficient_hop/efficient-hop_smolvlm-256m_camvid.py
    Description: Efficient HoP on SmolVLM-256M, on CamVid-QA
  - Name: efficient-hop-as_qwen2-0.5b_lingoqa
    Config: efficient_hop/efficient-hop-as_qwen2-0.5b_lingoqa.py
    Description: Efficient HoP on Qwen2-0.5B without the Question hint, so a clip is prefilled once
  - Name: hop-as_smolvlm-256m_camvid
    Config: hop/hop-as_smolvlm-256m_camvid.py
    Description: HoP on SmolVLM-256M without the Question hint, so a clip is prefilled once
  - Name: hop-plus_smolvlm-256m_camvid
    Config: hop/hop-plus_smolvlm-256m_camvid.py
    Description: SmolVLM-256M, told in words what a detector finds; the recommended config for CamVid-QA
  - Name: hop-plus_smolvlm-500m_lingoqa
    Config: hop/hop-plus_smolvlm-500m_lingoqa.py
    Description: SmolVLM-500M, told in words what a detector finds, on LingoQA
  - Name: hop-plus_smolvlm2-2.2b_lingoqa
    Config: hop/hop-plus_smolvlm2-2.2b_lingoqa.py
    Description: SmolVLM2-2.2B, told in words what a detector finds, on LingoQA
  - Name: hop-plus_qwen3-vl-2b_lingoqa
    Config: hop/hop-plus_qwen3-vl-2b_lingoqa.py
    Description: Qwen3-VL-2B, told in words what a detector finds, on LingoQA
  - Name: hop-plus_llava-1.5-7b_lingoqa
    Config: hop/hop-plus_llava-1.5-7b_lingoqa.py
    Description: LLaVA-1.5-7B, told in words what a detector finds, on LingoQA
  - Name: affinity_llava-1.5-7b_lingoqa
    Config: efficient_hop/affinity_llava-1.5-7b_lingoqa.py
    Description: "Stage 1: DINOv2-large distilled onto LLaVA's encoder, on LingoQA's frames"
  - Name: affinity_llava-1.5-7b_drama
    Config: efficient_hop/affinity_llava-1.5-7b_drama.py
    Description: "Stage 1: DINOv2-large distilled onto LLaVA's encoder, on DRAMA's frames"
  - Name: affinity_llava-1.5-7b_bddx
    Config: efficient_hop/affinity_llava-1.5-7b_bddx.py
    Description: "Stage 1: DINOv2-large distilled onto LLaVA's encoder, on BDD-X's frames"
  - Name: semantic_llava-1.5-7b_cityscapes
    Config: efficient_hop/semantic_llava-1.5-7b_cityscapes.py
    Description: "Stage 2: a Mask2Former head on LLaVA's encoder, on Cityscapes"
  - Name: hop-a_llava-1.5-7b_lingoqa
    Config: ablations/hop-a_llava-1.5-7b_lingoqa.py
    Description: The Affinity hint alone
    PaperScores: {Lingo-Judge: 64.6}
  - Name: hop-s_llava-1.5-7b_lingoqa
    Config: ablations/hop-s_llava-1.5-7b_lingoqa.py
    Description: The Semantic hint alone, without the label embedding
  - Name: hop-q_llava-1.5-7b_lingoqa
    Config: ablations/hop-q_llava-1.5-7b_lingoqa.py
    Description: The Question hint alone
  - Name: hop-as_llava-1.5-7b_lingoqa
    Config: ablations/hop-as_llava-1.5-7b_lingoqa.py
    Description: The Affinity and Semantic hints, without the label embedding
  - Name: hop-aq_llava-1.5-7b_lingoqa
    Config: ablations/hop-aq_llava-1.5-7b_lingoqa.py
    Description: The Affinity and Question hints
  - Name: hop-sq_llava-1.5-7b_lingoqa
    Config: ablations/hop-sq_llava-1.5-7b_lingoqa.py
    Description: The Semantic and Question hints, without the label embedding
  - Name: hop-asq_llava-1.5-7b_lingoqa
    Config: ablations/hop-asq_llava-1.5-7b_lingoqa.py
    Description: All three hints, without the label embedding
  - Name: hop-a-similarity_llava-1.5-7b_lingoqa
    Config: ablations/hop-a-similarity_llava-1.5-7b_lingoqa.py
    Description: The Affinity hint alone, as a similarity matrix
    PaperScores: {Lingo-Judge: 64.2}
  - Name: hop-groundingdino_llava-1.5-7b_lingoqa
    Config: ablations/hop-groundingdino_llava-1.5-7b_lingoqa.py
    Description: The Semantic hint from GroundingDINO
    PaperScores: {Lingo-Judge: 66.4}
  - Name: hop-clip-text_llava-1.5-7b_lingoqa
    Config: ablations/hop-clip-text_llava-1.5-7b_lingoqa.py
    Description: The Question hint from CLIP's text encoder
    PaperScores: {Lingo-Judge: 65.2}
  - Name: hop-k8_llava-1.5-7b_lingoqa
    Config: ablations/hop-k8_llava-1.5-7b_lingoqa.py
    Description: 8 Semantic queries in place of 16
  - Name: hop-k32_llava-1.5-7b_lingoqa
    Config: ablations/hop-k32_llava-1.5-7b_lingoqa.py
    Description: 32 Semantic queries in place of 16
  - Name: hop-k64_llava-1.5-7b_lingoqa
    Config: ablations/hop-k64_llava-1.5-7b_lingoqa.py
    Description: 64 Semantic queries in place of 16
  - Name: hop-concat_llava-1.5-7b_lingoqa
    Config: ablations/hop-concat_llava-1.5-7b_lingoqa.py
    Description: Fusion by concatenation
    PaperScores: {Lingo-Judge: 58.8}
  - Name: hop-self-cross_llava-1.5-7b_lingoqa
    Config: ablations/hop-self-cross_llava-1.5-7b_lingoqa.py
    Description: Self-cross fusion
    PaperScores: {Lingo-Judge: 65.2}
  - Name: hop-parallel_llava-1.5-7b_lingoqa
    Config: ablations/hop-parallel_llava-1.5-7b_lingoqa.py
    Description: Parallel fusion, as the paper prints it
    PaperScores: {Lingo-Judge: 66.6}
  - Name: hop-parallel-p_llava-1.5-7b_lingoqa
    Config: ablations/hop-parallel-p_llava-1.5-7b_lingoqa.py
    Description: Parallel fusion that attends to [P, hint], as the paper's GFLOPs imply
    PaperScores: {Lingo-Judge: 66.6}
  - Name: hop-sequential_llava-1.5-7b_lingoqa
    Config: ablations/hop-sequential_llava-1.5-7b_lingoqa.py
    Description: Sequential fusion, as the paper prints it
    PaperScores: {Lingo-Judge: 67.0}
  - Name: hop-sequential-p_llava-1.5-7b_lingoqa
    Config: ablations/hop-sequential-p_llava-1.5-7b_lingoqa.py
    Description: Sequential fusion that attends to [P, hint], as the paper's GFLOPs imply
    PaperScores: {Lingo-Judge: 67.0}
  - Name: hop_llava-1.5-7b_lingoqa-25pct
    Config: ablations/hop_llava-1.5-7b_lingoqa-25pct.py
    Description: HoP on 25% of LingoQA's training clips
    PaperScores: {Lingo-Judge: 64.0}
  - Name: llava-1.5-7b_lingoqa-25pct
    Config: ablations/llava-1.5-7b_lingoqa-25pct.py
    Description: The baseline on 25% of LingoQA's training clips
  - Name: hop_llava-1.5-7b_lingoqa-50pct
    Config: ablations/hop_llava-1.5-7b_lingoqa-50pct.py
    Description: HoP on 50% of LingoQA's training clips
  - Name: llava-1.5-7b_lingoqa-50pct
    Config: ablations/llava-1.5-7b_lingoqa-50pct.py
    Description: The baseline on 50% of LingoQA's training clips
  - Name: hop_llava-1.5-7b_lingoqa-75pct
    Config: ablations/hop_llava-1.5-7b_lingoqa-75pct.py
    Description: HoP on 75% of LingoQA's training clips
  - Name: llava-1.5-7b_lingoqa-75pct
    Config: ablations/llava-1.5-7b_lingoqa-75pct.py
    Description: The baseline on 75% of LingoQA's training clips
  - Name: align_vicuna-7b_llava-558k
    Config: llava_stages/align_vicuna-7b_llava-558k.py
    Description: "LLaVA's first stage for Vicuna-7B: the adapter alone learns from captions"
  - Name: instruct_vicuna-7b_llava-665k
    Config: llava_stages/instruct_vicuna-7b_llava-665k.py
    Description: "LLaVA's second stage for Vicuna-7B: the adapter and the LLM learn from conversations"
  - Name: align_qwen2.5-3b_llava-558k
    Config: llava_stages/align_qwen2.5-3b_llava-558k.py
    Description: "LLaVA's first stage for Qwen2.5-3B: the adapter alone learns from captions"
  - Name: instruct_qwen2.5-3b_llava-665k
    Config: llava_stages/instruct_qwen2.5-3b_llava-665k.py
    Description: "LLaVA's second stage for Qwen2.5-3B: the adapter and the LLM learn from conversations"
  - Name: align_qwen2-0.5b_llava-558k
    Config: llava_stages/align_qwen2-0.5b_llava-558k.py
    Description: "LLaVA's first stage for Qwen2-0.5B: the adapter alone learns from captions"
  - Name: instruct_qwen2-0.5b_llava-665k
    Config: llava_stages/instruct_qwen2-0.5b_llava-665k.py
    Description: "LLaVA's second stage for Qwen2-0.5B: the adapter and the LLM learn from conversations"
  - Name: hop-xtuner_llava-1.5-7b_lingoqa
    Config: xtuner/hop-xtuner_llava-1.5-7b_lingoqa.py
    Description: HoP on LLaVA-1.5-7B, on LingoQA, through xtuner's DeepSpeed
  - Name: smolvlm-256m_camvid2
    Config: baselines/smolvlm-256m_camvid2.py
    Description: SmolVLM-256M without hints, on CamVid-QA and CamVid-QA 2
  - Name: hop-scene_custom
    Config: hop_scene/hop-scene_custom.py
    Description: Any VLM with LoRA, told in words what DETR finds, on your own table
  - Name: efficient-hop-scene_custom
    Config: hop_scene/efficient-hop-scene_custom.py
    Description: Any VLM with LoRA, told in words what a head on its own tower finds
  - Name: efficient-hop-scene_smolvlm-256m_camvid2
    Config: hop_scene/efficient-hop-scene_smolvlm-256m_camvid2.py
    Description: SmolVLM-256M, told what a head on its own tower finds, on questions generated from CamVid's label maps
  - Name: hop-scene_smolvlm-256m_camvid2
    Config: hop_scene/hop-scene_smolvlm-256m_camvid2.py
    Description: SmolVLM-256M, told in words what DETR and a small segmenter find, on both CamVid sets
  - Name: hop-scene-detr_smolvlm-256m_camvid2
    Config: hop_scene/hop-scene-detr_smolvlm-256m_camvid2.py
    Description: SmolVLM-256M, told in words what DETR finds, on both CamVid sets
  - Name: segmenter_dinov2-small_camvid
    Config: hop_scene/segmenter_dinov2-small_camvid.py
    Description: The teacher of hop-scene on CamVid, a head on DINOv2-small
  - Name: segmenter_dinov2-small_camvid-held-out
    Config: hop_scene/segmenter_dinov2-small_camvid-held-out.py
    Description: That teacher, without the drive 0006R0
  - Name: segmenter_dinov2-small_camvid-25pct
    Config: hop_scene/segmenter_dinov2-small_camvid-25pct.py
    Description: That teacher, on a quarter of the training frames
  - Name: hop-scene_llava-1.5-7b_lingoqa
    Config: hop_scene/hop-scene_llava-1.5-7b_lingoqa.py
    Description: LLaVA-1.5-7B, told in words what Mask2Former finds, on LingoQA
  - Name: hop-scene_qwen3-vl-2b_lingoqa
    Config: hop_scene/hop-scene_qwen3-vl-2b_lingoqa.py
    Description: Qwen3-VL-2B, told in words what Mask2Former finds, on LingoQA
  - Name: hop-scene_qwen3-vl-2b_drivelm
    Config: hop_scene/hop-scene_qwen3-vl-2b_drivelm.py
    Description: Qwen3-VL-2B, told in words what Mask2Former finds, on DriveLM
  - Name: hop-scene_smolvlm-500m_lingoqa
    Config: hop_scene/hop-scene_smolvlm-500m_lingoqa.py
    Description: SmolVLM-500M, told in words what Mask2Former finds, on LingoQA
  - Name: hop-scene_smolvlm2-2.2b_lingoqa
    Config: hop_scene/hop-scene_smolvlm2-2.2b_lingoqa.py
    Description: SmolVLM2-2.2B, told in words what Mask2Former finds, on LingoQA
  - Name: hop_smolvlm-256m_camvid2
    Config: hop/hop_smolvlm-256m_camvid2.py
    Description: HoP on SmolVLM-256M, on CamVid-QA and CamVid-QA 2
