"""Keeps other people's libraries from reaching any host."""

import os
import sys

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TOKENIZERS_PARALLELISM="false")

pytest.register_assert_rewrite("parity.check")

_LOCAL = (None, "", "localhost", "127.0.0.1", "::1")
_attempts = []


def _refuse_other_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in _LOCAL:
        _attempts.append(host)
        raise OSError(f"These tests may not reach {host}.")


sys.addaudithook(_refuse_other_hosts)


@pytest.fixture(autouse=True)
def stays_here(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    torch.manual_seed(0)
    yield
    assert not _attempts
