import os

from hypothesis import settings

os.environ['HF_HUB_OFFLINE'] = '1'  # before transformers is imported

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile('seeded')
