import shutil

import torch
from mmengine.runner import CheckpointLoader
from safetensors.torch import save_file


def test_safetensors_loader_downloads_each_url_once(tmp_path, monkeypatch):
    requested_urls = []

    def copy_local_file(url, path):
        requested_urls.append(url)
        shutil.copy(tmp_path / url.split('/')[-2], path)

    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', copy_local_file)
    for value in (1, 2, 1):
        save_file(dict(weight=torch.tensor(value)), tmp_path / str(value))
        url = f'https://hub.invalid/{value}/model.safetensors'
        assert CheckpointLoader.load_checkpoint(url) == dict(weight=value)
    assert len(requested_urls) == 2


def test_safetensors_loader_reads_local_file(tmp_path):
    path = str(tmp_path / 'model.safetensors')
    save_file(dict(weight=torch.tensor(3)), path)
    assert CheckpointLoader.load_checkpoint(path) == dict(weight=3)
