import time
import timeit

import pytest

from hookbus._text.masking import mask
from hookbus._text.params import flatten

SECRET = "made-up-4nd-9uite-l0ng"


@pytest.mark.parametrize(
    "name",
    "password db_password PGPASSWORD api_key apiKey WANDB_API_KEY wandb_key token hf_token "
    "use_auth_token client_secret aws_secret_access_key Authorization credentials auth".split(),
)
def test_a_credential_is_masked_in_each_way_of_writing_it(name):
    assert flatten({"a": {name: SECRET}}) == {f"a.{name}": "***"}
    texts = [
        f"{name}: {SECRET}\r\nlr: 0.1",
        f'{name} = "{SECRET} two"\nlr = 0.1',
        f'{{"{name}": "{SECRET}", "lr": 0.1}}',
        f"train.py --{name} {SECRET} --lr 0.1",
        f"train.py --{name}={SECRET} --lr 0.1",
        f"train.py +logger.{name}={SECRET} lr=0.1",
        f"https://example.test/data?{name}={SECRET}&lr=0.1",
        f"export {name}={SECRET}\nexport LR=0.1",
        f"Config({name}='{SECRET}', lr=0.1)",
        f"env {name}={SECRET} python train.py --lr 0.1",
    ]
    for text in texts:
        assert SECRET not in mask(text) and "0.1" in mask(text), mask(text)
    assert flatten({"argv": [f"--{name}", SECRET, "x"]}) == {"argv": [f"--{name}", "***", "x"]}


@pytest.mark.parametrize(
    "text",
    [
        f"postgresql://user:{SECRET}@db/name",
        f"https://user:p@ss/{SECRET}@host/path",
        f"https://{SECRET}@host/repo.git",
        f"curl -H 'Authorization: Bearer {SECRET}'",
        f"password: |\n  {SECRET}\nlr: 1",
        f"api_keys:\n- {SECRET}\nlr: 1",
        f"token:\n  {SECRET}\nlr: 1",
        f'{{"api_keys": ["first", "{SECRET}"]}}',
        f"password: two words {SECRET}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
        f"note sk-{SECRET}",
    ],
)
def test_a_credential_is_found_by_its_place_or_shape(text):
    assert SECRET not in mask(text)


def test_settings_that_only_sound_like_credentials_are_kept():
    config = {
        "max_tokens": 512, "tokenizer": "bert-base", "pad_token": "padding", "eos_token_id": 2,
        "query_token": "<q>", "token_dropout": 0.1, "key": "image", "sort_key": "length",
        "key_dim": 64, "secret_dim": 8, "password_length": 12, "api_key_file": "/etc/key",
        "use_auth_token": True, "token": None, "author": "someone", "bypass": "yes",
        "url": "https://host:8080/a@b?lr=1", "monitor_key": "val_loss", "num_pass": 2,
    }  # fmt: skip
    assert flatten(config) == config
    text = "\n".join(f"{name}: {value}" for name, value in config.items())
    assert mask(text) == text


def test_a_credential_from_the_environment_is_masked_under_any_name(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    assert flatten({"header": f"x {SECRET} y"}) == {"header": "x *** y"}


@pytest.mark.parametrize(
    "unit",
    ["a", " ", "\n", "://a:", "token=", 'token="', "--", "Bearer ", "eyJ", "key: a", "token:\n"],
)
def test_repetitive_text_takes_no_quadratic_time(unit):
    def cpu_seconds(length):
        text = unit * (length // len(unit)) + " @\nend"
        return min(timeit.repeat(lambda: mask(text), timer=time.process_time, number=1, repeat=3))

    # Sixteen times the text takes 16 times as long if the work is linear, and 256 if quadratic.
    assert cpu_seconds(320_000) < 64 * cpu_seconds(20_000)
