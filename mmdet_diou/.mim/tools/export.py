"""The script of ``mim run mmdet-diou export``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['export', *sys.argv[1:]])
