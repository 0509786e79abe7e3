"""What drainer may write to a server, and when it takes a write back."""

import pytest

from drainer.core.ledger import Ledger
from drainer.core.servers import Address, Server, Stat, Target
from drainer.core.writes import addressed, correct, withdraw

BLANK = Address("127.0.0.1", 1)


def server(number: int, status: str = "UP", **changes: object) -> Server:
    row = Server("app", f"s{number}", 1, Address(f"10.0.0.{number}", 80), status, 1, False, 0, 0, 0)
    return row._replace(**changes)


def ledger_of(*servers: Server) -> Ledger:
    ledger = Ledger()
    ledger.absorb(Stat(list(servers), [], []), 0, whole=True)
    return ledger


def plan(leaving: list[Server], staying: list[Server]) -> tuple[list[str], list[str]]:
    writes, spared = withdraw(ledger_of(*leaving, *staying), leaving)
    return [write.state for write in writes], [one.slot for one in spared]


@pytest.mark.parametrize(
    ("leaving", "states"),
    [
        (server(1), ["drain"]),
        (server(1, "no check", load=3), ["drain"]),
        (server(1, "UP 1/3"), ["drain"]),
        (server(1, "DRAIN", load=1), []),
        (server(1, "DRAIN"), ["maint"]),
        (server(1, "DOWN"), ["maint"]),
        (server(1, weight=0), ["maint"]),
        (server(1, "MAINT"), []),
        (server(1, "MAINT (via b/s)"), []),
    ],
)
def test_a_server_goes_to_drain_then_to_maint_once_idle_and_never_back(
    leaving: Server, states: list[str]
) -> None:
    assert plan([leaving], [server(2)]) == (states, [])


@pytest.mark.parametrize(
    "other",
    [
        server(2, "DOWN"),
        server(2, "DRAIN"),
        server(2, "MAINT"),
        server(2, "NOLB"),
        server(2, weight=0),
        server(2, backup=True),
        server(2, address=BLANK),
        server(2, backend="other"),
    ],
)
def test_the_last_working_server_is_spared_whatever_else_is_listed(other: Server) -> None:
    assert plan([server(1)], [other]) == ([], ["s1"])


def test_servers_that_leave_together_leave_one_behind() -> None:
    assert plan([server(1), server(2), server(3)], []) == (["drain", "drain"], ["s3"])


def test_a_server_that_is_named_twice_counts_once() -> None:
    assert plan([server(1), server(1)], [server(2)]) == (["drain"], [])


def test_a_backup_goes_only_while_an_ordinary_server_works() -> None:
    assert plan([server(1, backup=True)], [server(2)]) == (["drain"], [])
    assert plan([server(1, backup=True)], [server(2, "DOWN")]) == ([], ["s1"])


def test_a_slot_that_the_pod_has_left_is_not_its_to_write() -> None:
    ledger, pod = ledger_of(server(1)), Target(frozenset({"10.0.0.1"}))
    assert addressed(ledger, pod) == [server(1)]
    ledger.absorb(Stat([server(2, slot="s1", load=1)], [], []), 1, whole=True)
    assert addressed(ledger, pod) == []


@pytest.mark.parametrize(
    ("claimed", "leaving", "ready", "state"),
    [
        (server(1, "DRAIN"), False, True, "ready"),
        (server(1, "MAINT"), False, True, "ready"),
        (server(1, "MAINT"), True, True, None),  # held, and so still an endpoint
        (server(1, "MAINT"), False, False, None),
        (server(1), False, True, None),
        (server(1, "DRAIN", address=BLANK), False, False, "maint"),
        (server(1, "UP", address=BLANK), False, False, "maint"),  # a `ready` that landed late
        (server(1, "DOWN", address=BLANK), False, False, "maint"),  # its checks hide a `drain`
        (server(1, "MAINT", address=BLANK), False, True, None),
    ],
)
def test_a_claimed_slot_is_put_back_as_its_present_address_needs(
    claimed: Server, leaving: bool, ready: bool, state: str | None
) -> None:
    write = correct(claimed, lambda _: leaving, lambda _: ready)
    assert (write and write.state) == state
