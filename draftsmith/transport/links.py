"""From `engine.protocol` to the way that this node reaches the store."""

from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection
from draftsmith.transport import rdma
from draftsmith.transport.ports import is_loopback
from draftsmith.transport.store import Link, route_to
from draftsmith.transport.trial import fault_of

RDMA_REMEDY = (
    "Set engine.rdma_devices to devices that reach each other, raise the locked-memory limit (ulimit -l), or "
    "set engine.protocol=tcp."
)


def check_protocol(section: EngineSection) -> None:
    """Mooncake itself would accept RDMA with no device, and fail at the first transfer."""
    if section.protocol == "rdma" and not (section.rdma_devices or rdma.rdma_devices()):
        raise UserError(
            f"engine.protocol is rdma, but {rdma.DEVICES} lists no device with an active port that "
            f"NCCL_IB_HCA allows (EFA does not count), or {rdma.VERBS} is missing. Set engine.rdma_devices, "
            "or engine.protocol=tcp."
        )


def link_to(master: str, section: EngineSection) -> Link:
    """The link to try first."""
    check_protocol(section)
    route = route_to(master)
    host = section.host or route
    if section.protocol == "tcp" or (section.protocol == "auto" and is_loopback(host)):
        return Link(master, host, "tcp")
    devices = section.rdma_devices or ",".join(rdma.rdma_devices())
    return Link(master, host, "rdma" if devices else "tcp", devices)


def working_link(master: str, section: EngineSection) -> tuple[Link, str]:
    """The link after a trial within this node, and why it is not RDMA if that was tried and failed."""
    link = link_to(master, section)
    if link.protocol == "tcp" or not (fault := fault_of(link)):
        return link, ""
    cause = f"{link.describe()} failed: {fault}."
    if section.protocol == "rdma":
        raise UserError(f"{cause} {RDMA_REMEDY}")
    return link.over_tcp(), cause


def fallback_warning(cause: str) -> str:
    return f"{cause} Hidden states travel over TCP instead, which is slower. {RDMA_REMEDY}"
