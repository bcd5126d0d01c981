from contextlib import ExitStack, closing

import pytest

from rangegate.daemon import config
from tests.integration.daemon.fake_daemon import FakeDaemon, get_free_endpoint


@pytest.fixture
def exit_stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def daemon(exit_stack, tmp_path_factory):
    network = config.NetworkSettings(get_free_endpoint(), get_free_endpoint())
    return exit_stack.enter_context(closing(FakeDaemon(tmp_path_factory.mktemp("d"), network)))
