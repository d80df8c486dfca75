"""Who may open a link."""

import queue
import socket

import pytest

from closeranks.transports.door import Door

SECRET = "the gang's"


@pytest.fixture(scope="module")
def callee():
    """Attempt 2 of rank 1, which knows that rank 0 is at attempt 1. It listens for as long as the process lives."""
    listener, admitted = socket.create_server(("127.0.0.1", 0)), queue.SimpleQueue()
    Door(1, 2, SECRET).serve(listener, lambda peer, attempt: attempt >= 1, lambda *caller: admitted.put(caller))
    return listener.getsockname(), admitted


def assert_next_admitted_is_the_current_attempt(address, admitted):
    with Door(0, 1, SECRET).call(address, 1, 2) as ours:
        peer, attempt, theirs = admitted.get(timeout=5)
        with theirs:
            assert (peer, attempt, theirs.getpeername()) == (0, 1, ours.getsockname())


@pytest.mark.parametrize(
    ("attempt", "secret", "wanted"),
    [(0, SECRET, 2), (1, "another gang's", 2), (1, SECRET, 1)],
    ids=["an old attempt", "another secret", "a call for the predecessor"],
)
def test_a_wrong_caller_is_refused_and_the_right_one_still_gets_in(callee, attempt, secret, wanted):
    with pytest.raises(ConnectionError):
        Door(0, attempt, secret).call(callee[0], 1, wanted)
    assert_next_admitted_is_the_current_attempt(*callee)


def test_the_callee_checks_the_secret_itself(callee):
    class Trusting(Door):
        def _check(self, sock, said):
            sock.recv(len(self._proof(said)), socket.MSG_WAITALL)

    with pytest.raises(ConnectionError, match="hung up"):
        Trusting(0, 1, "another gang's").call(callee[0], 1, 2)
    assert_next_admitted_is_the_current_attempt(*callee)
