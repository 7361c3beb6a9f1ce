import pytest

from support import processes


@pytest.fixture(scope="session")
def mlflow_url(tmp_path_factory):
    with processes.mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture
def relay(mlflow_url):
    relay = processes.Relay(mlflow_url)
    yield relay
    relay.close()
