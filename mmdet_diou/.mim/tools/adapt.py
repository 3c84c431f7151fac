"""The script of ``mim run mmdet-diou adapt``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['adapt', *sys.argv[1:]])
