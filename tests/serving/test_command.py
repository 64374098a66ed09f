"""What `hopmm serve` refuses before it loads a model or listens."""

import socket

import pytest

from hopmm import UserError
from hopmm.serving.server import serve
from tests.helpers import error_of


def test_the_command_refuses_before_it_loads_a_model(capsys):
    command = ['serve', '--model', 'absent']
    with socket.create_server(('127.0.0.1', 0)) as taken:
        port = taken.getsockname()[1]
        assert f'cannot listen on 127.0.0.1:{port}' in error_of(capsys, *command, '--port', port)
    assert 'the API key is empty' in error_of(capsys, *command, '--api-key', '')
    assert '--max-queue must be' in error_of(capsys, *command, '--max-queue', 0)


@pytest.fixture
def bound(monkeypatch):
    """Lists the addresses that would be bound. None is, and no name is looked up."""
    addresses, resolve = [], socket.getaddrinfo
    names = {'localhost': '127.0.0.1', 'localhost.invalid': '192.0.2.1'}

    class Unbound(socket.socket):
        def __init__(self, *_, **__):
            super().__init__()  # IPv4, since the machine may have no IPv6

        def bind(self, address):
            addresses.append(address[0])
            raise OSError('a mock')

    def numeric(host, port, family):
        return resolve(names.get(host, host), port, family, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, 'socket', Unbound)
    monkeypatch.setattr(socket, 'getaddrinfo', numeric)
    monkeypatch.delenv('HOPMM_API_KEY', raising=False)
    return addresses


@pytest.mark.parametrize('host', ['0.0.0.0', '0', '', '::', '192.0.2.1', 'localhost.invalid'])
def test_a_host_off_loopback_needs_a_key_or_the_flag(host, bound, capsys, monkeypatch):
    command = ['serve', '--model', 'absent', '--host', host]
    assert 'reach it without a key' in error_of(capsys, *command)
    with pytest.raises(UserError, match='reach it without a key'):
        serve('absent', host=host)
    for blank in ('', ' '):
        monkeypatch.setenv('HOPMM_API_KEY', blank)
        assert 'the API key is empty' in error_of(capsys, *command)
    assert not bound
    monkeypatch.setenv('HOPMM_API_KEY', 'secret')
    with pytest.raises(UserError, match='a mock'):
        serve('absent', host=host)
    monkeypatch.delenv('HOPMM_API_KEY')
    for flags in (['--api-key', 'secret'], ['--allow-no-key']):
        assert 'a mock' in error_of(capsys, *command, *flags)
    assert len(bound) == 3


def test_loopback_needs_no_key(bound, capsys):
    for host in ('localhost', '127.0.0.2', '::1'):
        error_of(capsys, 'serve', '--model', 'absent', '--host', host)
    assert bound == ['127.0.0.1', '127.0.0.2', '::1']
