"""The same as `hopmm train`."""

import sys

from hopmm.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
