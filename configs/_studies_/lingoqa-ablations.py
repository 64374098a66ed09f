# The paper's ablations, each compared with HoP. The paper's scores come from the model index.
_ON = '_llava-1.5-7b_lingoqa'

processes = 8
seeds = [0, 1, 2]
keep_checkpoints = False

variants = {
    'HoP': dict(config='hop' + _ON, curve='HoP'),
    'No hints': dict(config='llava-1.5-7b_lingoqa', curve='No hints'),
    'A': 'hop-a' + _ON,
    'S': 'hop-s' + _ON,
    'Q': 'hop-q' + _ON,
    'A + S': 'hop-as' + _ON,
    'A + Q': 'hop-aq' + _ON,
    'S + Q': 'hop-sq' + _ON,
    'A + S + Q, no label embedding': 'hop-asq' + _ON,
    'A as similarity': 'hop-a-similarity' + _ON,
    'S from GroundingDINO': 'hop-groundingdino' + _ON,
    'Q from CLIP': 'hop-clip-text' + _ON,
    'K = 8': 'hop-k8' + _ON,
    'K = 32': 'hop-k32' + _ON,
    'K = 64': 'hop-k64' + _ON,
    'Concatenation': 'hop-concat' + _ON,
    'Self-cross': 'hop-self-cross' + _ON,
    'Parallel': 'hop-parallel' + _ON,
    'Parallel, to P and the hint': 'hop-parallel-p' + _ON,
    'Sequential': 'hop-sequential' + _ON,
    'Sequential, to P and the hint': 'hop-sequential-p' + _ON,
    'HoP, 25%': dict(config='hop' + _ON + '-25pct', curve='HoP'),
    'HoP, 50%': dict(config='hop' + _ON + '-50pct', curve='HoP'),
    'HoP, 75%': dict(config='hop' + _ON + '-75pct', curve='HoP'),
    'No hints, 25%': dict(config='llava-1.5-7b_lingoqa-25pct', curve='No hints'),
    'No hints, 50%': dict(config='llava-1.5-7b_lingoqa-50pct', curve='No hints'),
    'No hints, 75%': dict(config='llava-1.5-7b_lingoqa-75pct', curve='No hints'),
}
