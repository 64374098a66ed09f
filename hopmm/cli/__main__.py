import sys

from hopmm.cli import main

sys.exit(main())
