"""The start-up check of the transport, which needs no engine and no other rank."""

from contextlib import ExitStack
from pathlib import Path

from draftsmith.engines.processes import LOOPBACK, free_port, stop
from draftsmith.errors import UserError
from draftsmith.features.mooncake.services import start_master
from draftsmith.recipe.schema import EngineSection
from draftsmith.transport.links import check_protocol, fallback_warning, working_link
from draftsmith.transport.store import Lost, import_mooncake
from draftsmith.transport.trial import MAX_SECONDS, try_transfer


def check_transport(section: EngineSection, log_dir: Path) -> str:
    """Sends known bytes between two clients, and says how hidden states will travel. It logs nothing."""
    import_mooncake()
    check_protocol(section)
    with ExitStack() as stack:
        master = section.master
        if not master:
            port = free_port()
            log = log_dir / f"master-check-{port}.log"  # ranks share the folder
            service = start_master(LOOPBACK, port, log, MAX_SECONDS)
            stack.callback(log.unlink, missing_ok=True)
            stack.callback(stop, [service])
            master = f"{LOOPBACK}:{port}"
        link, cause = working_link(master, section)
        if link.protocol == "tcp":
            try:
                try_transfer(link)
            except Lost as error:
                raise UserError(
                    f"A transfer over TCP at {link.host} failed: {error}. Set engine.host to an address of "
                    "this node that no firewall blocks, and check engine.master."
                ) from None
    return fallback_warning(cause) if cause else f"Hidden states travel over {link.describe()}."
