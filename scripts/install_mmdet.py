"""Installs MMDetection 3.3 for this interpreter's torch, patched for recent Python versions."""

import hashlib
import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen
from zipfile import ZipFile

import torch

# Downloaded directly, because `pip download` would run the unpatched setup.py.
MMCV_URL = (
    'https://files.pythonhosted.org/packages/a7/19/'
    'f97f0fd4d432113a232e75f965335be6b7bb6557ae9faf8051e9a012cadd/mmcv-2.1.0.tar.gz'
)
MMCV_SHA256 = 'd387bcab66b467479b6660310e23746cfc79c6e57acf04094680adb499a5cd3f'

SETUP_REPLACEMENTS = {
    "locals()['__version__']": "'2.1.0'",  # since Python 3.13, `exec` does not update `locals()`
    'c++17': 'c++20',  # required by torch's headers
}
# Python 3.14 removed `find_loader`.
FIND_LOADER_REPLACEMENTS = {
    'import pkgutil': 'import importlib.util',
    'pkgutil.find_loader': 'importlib.util.find_spec',
}
FIND_LOADER_FILES = 'mmcv/utils/ext_loader.py', 'mmengine/utils/dl_utils/misc.py'
WHEEL_PATTERN = 'mmcv-2.1.0-*.whl'


def main() -> None:
    """Install mmcv and MMDetection, compiling mmcv unless its wheel is cached."""
    run_pip('install', 'setuptools<80', 'wheel', 'ninja', 'psutil', 'numpy')
    cache_root = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache')
    build_tag = f'{sys.implementation.cache_tag}-{torch.__version__}'
    cache_directory = cache_root / 'mmdet-diou' / build_tag
    gpu_tag = get_gpu_tag()
    if gpu_tag is None and torch.cuda.is_available():
        print(
            'mmcv cannot be compiled for the GPU: nvcc was not found. Install the CUDA toolkit or '
            'set CUDA_HOME, then run this script again.',
            file=sys.stderr,
        )
        os.environ['CUDA_VISIBLE_DEVICES'] = ''  # mmcv's setup.py would attempt a CUDA build
    wheel_path = find_cached_wheel(cache_directory, gpu_tag)
    if wheel_path is None:
        wheel_directory = cache_directory / (gpu_tag or '')
        print(
            f'Compiling mmcv into {wheel_directory}: 8 minutes on 2 cores, more with CUDA.',
            flush=True,
        )
        build_mmcv_wheel(wheel_directory)
        wheel_path = next(wheel_directory.glob(WHEEL_PATTERN))
    if gpu_tag is not None:  # pip would keep an installed CPU-only build, whose version is the same
        run_pip('install', '--force-reinstall', '--no-deps', wheel_path)
    run_pip('install', 'mmdet==3.3.0', wheel_path)
    for relative_path in FIND_LOADER_FILES:
        patch_file(Path(sysconfig.get_path('platlib'), relative_path), FIND_LOADER_REPLACEMENTS)


def get_gpu_tag() -> str | None:
    """Name the GPU architectures that mmcv would be compiled for.

    Returns:
        A directory name such as ``'gpu-8.0-9.0'``, or ``None`` if only a CPU build is possible.
    """
    from torch.utils import cpp_extension  # requires setuptools

    cuda_home = cpp_extension.CUDA_HOME
    has_nvcc = cuda_home is not None and any(Path(cuda_home, 'bin').glob('nvcc*'))
    has_compiler = has_nvcc or bool(torch.version.hip and cpp_extension.ROCM_HOME)
    if os.environ.get('FORCE_CUDA') != '1' and not (has_compiler and torch.cuda.is_available()):
        return None
    architectures = re.findall(r'[\w.+]+', os.environ.get('TORCH_CUDA_ARCH_LIST', '')) or [
        '.'.join(map(str, torch.cuda.get_device_capability(index)))
        for index in range(torch.cuda.device_count())
    ]
    return '-'.join(['gpu', *sorted(set(architectures))])


def find_cached_wheel(cache_directory: Path, gpu_tag: str | None) -> Path | None:
    """Find a compiled mmcv that is as capable as a new build would be.

    Args:
        cache_directory: The cache of this Python and torch, with a subdirectory per GPU tag.
        gpu_tag: The result of ``get_gpu_tag``.

    Returns:
        The path of the wheel, or ``None`` if mmcv has to be compiled.
    """
    untagged_wheels = list(cache_directory.glob(WHEEL_PATTERN))
    if gpu_tag is None:  # a GPU build has the CPU operators too
        wheels = [*untagged_wheels, *sorted(cache_directory.glob(f'*/{WHEEL_PATTERN}'))]
    else:
        tagged_wheels = (cache_directory / gpu_tag).glob(WHEEL_PATTERN)
        wheels = [*tagged_wheels, *filter(has_gpu_kernels, untagged_wheels)]
    return wheels[0] if wheels else None


def has_gpu_kernels(wheel_path: Path) -> bool:
    """Return whether the extension in an mmcv wheel has a section of CUDA or HIP device code."""
    with ZipFile(wheel_path) as wheel:
        return any(
            re.search(rb'\.(nv|hip)_fatb', wheel.read(name))
            for name in wheel.namelist()
            if name.startswith('mmcv/_ext.')
        )


def build_mmcv_wheel(wheel_directory: Path) -> None:
    """Download, patch and compile mmcv 2.1.0.

    Args:
        wheel_directory: The output directory for the wheel.

    Raises:
        SystemExit: If the download does not match ``MMCV_SHA256``.
    """
    with urlopen(MMCV_URL, timeout=180) as response:
        archive = response.read()
    if hashlib.sha256(archive).hexdigest() != MMCV_SHA256:
        sys.exit(f'{MMCV_URL} does not have the expected checksum')
    with TemporaryDirectory() as build_directory, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(build_directory, filter='data')
        source_directory = Path(build_directory, 'mmcv-2.1.0')
        patch_file(source_directory / 'setup.py', SETUP_REPLACEMENTS)
        os.environ.setdefault('MAX_JOBS', str(os.cpu_count()))
        os.environ.update(
            PATH=os.pathsep.join([sysconfig.get_path('scripts'), os.environ['PATH']]),  # for ninja
            CFLAGS='-O3 -DNDEBUG',  # Python's flags without -g, which slows the build
        )
        options = '--no-deps', '--no-build-isolation', '--no-cache-dir'
        run_pip('wheel', *options, '-w', wheel_directory, source_directory)


def patch_file(path: Path, replacements: dict[str, str]) -> None:
    """Replace strings in a text file, in place.

    Args:
        path: The path of the file.
        replacements: The new text for each old text. An old text need not occur in the file.
    """
    text = path.read_text(encoding='utf-8')
    for old, new in replacements.items():
        text = text.replace(old, new)
    path.write_text(text, encoding='utf-8')


def run_pip(*args: str | Path) -> None:
    """Run this interpreter's pip with ``args``, and raise ``CalledProcessError`` if it fails."""
    subprocess.run([sys.executable, '-m', 'pip', '--quiet', *args], check=True)


if __name__ == '__main__':
    main()
