from itertools import chain
from pathlib import Path
from runpy import run_path
from shutil import copy, copytree, ignore_patterns

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# The tested versions: 4.48, which xtuner pins, and 5.18 to 5.27. `base` needs 5.18, and uses
# private members that any release may change.
UNTESTED = [*(f'4.{minor}' for minor in range(49, 58)), *(f'5.{minor}' for minor in range(18))]
TRANSFORMERS = 'transformers>=4.48.0,<5.28' + ''.join(f',!={each}.*' for each in UNTESTED)
SERVER = ['fastapi>=0.115', 'prometheus-client>=0.20', 'pydantic>=2.8', 'uvicorn>=0.30']
EXTRAS = {
    'captions': ['pycocoevalcap==1.2'],
    'endpoint': ['openai>=1.55.3'],
    'engine': ['aiohttp>=3.10', 'anyio>=4', 'pybase64'],
    'judge': ['openai>=1.55.3'],
    'lora': ['bitsandbytes>=0.45', 'peft>=0.14'],
    'quantize': ['torchao>=0.18,<0.19'],  # its AWQ is a prototype, and may change
    'serve': SERVER,
    'smolvlm': ['num2words'],  # for SmolVLM 2's processor
    'tensorboard': ['tensorboard'],
    'tables': ['openpyxl>=3.1', 'pyarrow>=14'],
    'video': ['av>=17'],
}
TEST = [
    *chain(*EXTRAS.values()),
    *('hypothesis', 'psutil', 'pytest', 'pytest-xdist>=3.8'),
]
# xtuner pins old versions, which Gradio refuses, and so has a test environment of its own.
UI = [*SERVER, *EXTRAS['video'], 'gradio>=6.34,<7']
DOCS = ['mkdocs>=1.6,<2', 'mkdocs-material>=9.5', 'mkdocstrings[python]>=0.26']
OTHER_EXTRAS = {
    'dev': [
        *(*TEST, *UI, *DOCS),
        *('build', 'import-linter', 'mypy', 'playwright', 'pre-commit', 'ruff', 'selenium>=4.32'),
    ],
    'test': TEST,
    'ui': UI,
    'wandb': ['wandb'],
    'xtuner': ['deepspeed>=0.20', 'xtuner==0.2.0'],
}


class BuildForMim(build_py):
    """Ships the configs, the tools and the model index where OpenMMLab packages keep theirs."""

    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, 'hopmm', '.mim')
        left_out = ignore_patterns('__pycache__', 'analysis_tools', 'quickstart.py')  # need a clone
        for folder in ('configs', 'tools'):
            copytree(folder, target / folder, ignore=left_out, dirs_exist_ok=True)
        copy('model-index.yml', target)


setup(
    name='hopmm',
    version=run_path('hopmm/version.py')['__version__'],
    description='Question answering about driving scenes with Hints of Prompt',
    long_description=Path('README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    packages=find_packages(include=['hopmm', 'hopmm.*']),
    python_requires='>=3.10',
    install_requires=[
        'chardet>=7.8,<8',
        'ftfy',  # with regex, imported by mmsegmentation, which declares neither
        'huggingface-hub>=0.24',
        'inflection',
        'jinja2',
        'matplotlib>=3.7',
        'mmcv-lite>=2.1.0,<2.2.0',
        'mmdet>=3.3,<3.4',
        'mmengine>=0.10.6,<0.12',
        'mmpretrain>=1.2,<1.3',
        'mmsegmentation>=1.2.2,<1.3',
        'numpy',
        'packaging',
        'pillow>=10.1',
        'platformdirs',
        'protobuf',  # with sentencepiece, for tokenizers that ship only tokenizer.model
        'pyyaml',
        'regex',
        'safetensors>=0.4.3',
        'scipy',  # transformers' Mask2Former does not build without it
        'sentencepiece',
        'timm',  # DETR's ResNet
        'torch>=2.6',
        'torchvision',
        'tqdm',
        TRANSFORMERS,
    ],
    extras_require={**EXTRAS, **OTHER_EXTRAS},
    package_data={
        'hopmm.apis.export': ['*.jinja'],
        'hopmm.serving.page': ['*.css', '*.html', '*.js'],
        'hopmm.visualization': ['*.html', '*.js'],
    },
    entry_points={'console_scripts': ['hopmm = hopmm.cli:main']},
    cmdclass={'build_py': BuildForMim},
)
