"""The ``mmdet-diou`` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.util import find_spec


def main(argv: Sequence[str] | None = None) -> None:
    """Parse a command line and run its subcommand.

    Args:
        argv: The arguments after the program name. Defaults to ``sys.argv[1:]``.

    Raises:
        SystemExit: With status 2 for invalid arguments, a ``UsageError``, an ``OSError`` or a
            ``ValueError``, 1 for a missing MMDetection, a failed cell of ``ablate`` or an export
            that differs from PyTorch, and 130 for an interrupt.
    """
    parser = argparse.ArgumentParser(
        prog='mmdet-diou', description='Tools of mmdet-diou. To train or test, use mim.'
    )
    if find_spec('mmdet') is None:
        parser.exit(1, 'mmdet-diou requires MMDetection: mim install "mmcv<2.2" mmdet\n')
    from .ablate import command as ablate
    from .adapt import command as adapt
    from .compare import command as compare
    from .demo import command as demo
    from .errors import UsageError
    from .export import command as export
    from .simulate import command as simulate

    subparsers = parser.add_subparsers(dest='command', required=True)
    commands = dict(
        demo=demo, adapt=adapt, compare=compare, ablate=ablate, export=export, simulate=simulate
    )
    for name, module in commands.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (UsageError, OSError, ValueError) as error:
        parser.exit(2, f'mmdet-diou: {" ".join(str(error).split())}\n')
    except KeyboardInterrupt:
        parser.exit(130, 'mmdet-diou: interrupted\n')
