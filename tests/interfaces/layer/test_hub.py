"""A hub id in place of a folder. No test here reaches the network."""

import json
import shutil

import huggingface_hub
import pytest

from pypto_moe import MoELayer
from pypto_moe.tools.common.presets import find_model
from support import checkpoints
from support.cases import assert_identical

NAME, INDEX = "org/model", "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints.go_offline(monkeypatch, tmp_path / "cache")
    return checkpoints.cached_model(tmp_path / "cache", NAME)


@pytest.fixture
def remote(tmp_path, monkeypatch, snapshot):
    """A folder that stands in for the model on the hub."""
    folder = tmp_path / "remote"

    def download(hub_id, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


def files(folder):
    return {path.name for path in folder.iterdir()}


def assert_loads_as(folder):
    assert_identical(*(tuple(MoELayer.from_checkpoint(path, 1).buffers()) for path in (NAME, folder)))


def test_only_the_needed_files_are_fetched(remote, snapshot):
    checkpoints.save(remote, max_shard_size="100KB")
    assert find_model(NAME) == find_model(str(remote)) and files(snapshot) == {"config.json"}
    for layer, state in ((0, "is dense"), (7, "does not exist")):
        with pytest.raises(ValueError, match=f"layer {layer} {state}"):
            MoELayer.from_checkpoint(NAME, layer)
    assert files(snapshot) == {"config.json", INDEX}
    assert_loads_as(remote)
    homes = json.loads((remote / INDEX).read_text())["weight_map"]
    shards = {shard for name, shard in homes.items() if name.startswith(checkpoints.MLP)}
    assert shards < set(homes.values()) and files(snapshot) == {"config.json", INDEX, *shards}


@pytest.mark.parametrize("form", ["plain", "modelslim"])
def test_weights_without_an_index(remote, snapshot, form):
    checkpoints.save(remote, form=form)
    assert_loads_as(remote)
    assert files(remote) - files(snapshot) == {"generation_config.json"}


def test_the_cache_serves_offline(snapshot, command):
    checkpoints.save(snapshot, max_shard_size="500KB")
    assert_loads_as(snapshot)
    assert find_model(NAME) == find_model(str(snapshot))
    assert "layer 0 is dense" in command("run", "--checkpoint", NAME, "--layer", 0).err


def test_a_local_folder_comes_first(tmp_path):
    checkpoints.save(tmp_path / NAME)
    assert_loads_as(tmp_path / NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("models/typo", "models/typo is no local path, and fetching config.json .* hub failed"),
        ("./org/model", "or a hub id such as org/name"),
        ("a/b/c", "or a hub id such as org/name"),
        ("typo/config.json", "or a hub id such as org/name"),
    ],
)
def test_a_mistyped_path(name, message):
    with pytest.raises(FileNotFoundError, match=message):
        MoELayer.from_checkpoint(name, 1)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        find_model(name)
