"""The script of ``mim run mmdet-diou simulate``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['simulate', *sys.argv[1:]])
