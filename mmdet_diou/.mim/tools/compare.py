"""The script of ``mim run mmdet-diou compare``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['compare', *sys.argv[1:]])
