"""The same as `hopmm test`."""

import sys

from hopmm.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
