"""Python runs this in each process that the tests start, since conftest.py puts it on the path.

Importing torch and transformers makes half a million objects. The garbage collector would search
them over and over during the imports and again at the exit, for a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
