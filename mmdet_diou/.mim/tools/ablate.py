"""The script of ``mim run mmdet-diou ablate``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['ablate', *sys.argv[1:]])
