import errno
from pathlib import Path

import pytest

from mmdet_diou.utils.files import write_atomically


def test_write_atomically_follows_symlink_and_keeps_permissions(tmp_path):
    target = tmp_path / 'target.txt'
    target.touch(0o600)
    (tmp_path / 'link.txt').symlink_to(target)
    write_atomically(tmp_path / 'link.txt', 'Hündin')
    assert (tmp_path / 'link.txt').is_symlink() and target.read_bytes() == b'H\xc3\xbcndin'
    assert target.stat().st_mode & 0o777 == 0o600


def test_write_atomically_keeps_old_content_on_full_disk(tmp_path, monkeypatch):
    def write_partially(path, content):
        path.write_text('partial')
        raise OSError(errno.ENOSPC, 'No space left on device')

    path = tmp_path / 'report.html'
    path.write_text('old')
    monkeypatch.setattr(Path, 'write_bytes', write_partially)
    with pytest.raises(OSError, match=r'No space left on device: .*/report\.html'):
        write_atomically(path, 'new')
    assert path.read_text() == 'old' and list(tmp_path.iterdir()) == [path]
