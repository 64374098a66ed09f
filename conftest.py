import os
from tempfile import TemporaryDirectory

from hypothesis import settings

os.environ['HF_HUB_OFFLINE'] = '1'  # before transformers is imported
_state = TemporaryDirectory()  # so that the tests' plugins are not recorded as the user's own
os.environ['XDG_STATE_HOME'] = _state.name

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile('seeded')
