"""The pytest plug-in. Every pytest run loads this file, so it imports nothing heavy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from crosspath.commands.check.assertions import Assertions

_PROPERTY = "crosspath"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("crosspath").addoption(
        "--crosspath-update",
        action="store_true",
        help="write crosspath's baseline entries instead of comparing with them",
    )


@pytest.fixture(scope="session")
def _crosspath_fork_servers() -> Iterator[None]:
    from crosspath.runtime.fork_server import keeping_fork_servers

    with keeping_fork_servers():
        yield


@pytest.fixture(name="crosspath")
def crosspath_fixture(
    request: pytest.FixtureRequest, _crosspath_fork_servers: None
) -> Iterator["Assertions"]:
    """Asserts that a module has no graph breaks or recompiles, or that the paths agree on it."""
    from crosspath.commands.check.assertions import Assertions

    config = request.config
    assertions = Assertions(
        request.node.nodeid, config.rootpath, config.getoption("crosspath_update")
    )
    yield assertions
    # A report's properties reach the main process under xdist too.
    request.node.user_properties += [(_PROPERTY, remark) for remark in assertions.remarks]


def pytest_terminal_summary(terminalreporter: Any) -> None:
    remarks = {
        remark
        for reports in terminalreporter.stats.values()
        for report in reports
        for name, remark in getattr(report, "user_properties", ())
        if name == _PROPERTY
    }
    if remarks:
        terminalreporter.section("crosspath")
        for remark in sorted(remarks):
            terminalreporter.line(remark)
