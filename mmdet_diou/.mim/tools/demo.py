"""The script of ``mim run mmdet-diou demo``."""

import sys

from mmdet_diou.tools.cli import main

if __name__ == '__main__':
    main(['demo', *sys.argv[1:]])
