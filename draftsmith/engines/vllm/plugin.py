"""vLLM keeps captured hidden states as one more layer of its KV cache. This sends them from there."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.model_executor.models.extract_hidden_states import ExtractHiddenStatesModel
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.v1.core.sched.scheduler import Scheduler

from draftsmith.engines.vllm.pages import read_pages
from draftsmith.transport.record import Layout
from draftsmith.transport.writer import RecordWriter, Settings, Ticket, first_wanted_row


@dataclass
class Finished:
    request_id: str
    ticket: Ticket
    tokens: list[int]
    blocks: tuple[list[int], ...]  # for each group of cache layers


@dataclass
class Outbox(KVConnectorMetadata):
    requests: list[Finished] = field(default_factory=list)


class Connector(KVConnectorBase_V1, SupportsHMA):
    """One instance lives in the scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._groups = kv_cache_config.kv_cache_groups
        self._outbox = Outbox()
        self._writer: RecordWriter | None = None

    # In the scheduler

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        """True holds the request's blocks until a worker reports it sent."""
        ticket = (request.kv_transfer_params or {}).get("draftsmith")
        if not ticket or not request.num_output_tokens:  # not ours, or aborted before its last chunk ran
            return False, None
        self._outbox.requests.append(
            Finished(request.request_id, ticket, request.prompt_token_ids, block_ids)
        )
        return True, None

    def build_connector_meta(self, scheduler_output: Any) -> Outbox:
        outbox, self._outbox = self._outbox, Outbox()
        return outbox

    def get_finished_count(self) -> int:
        return 1  # only the last stage's first worker sends

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    # In the workers

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        names = [name for name in kv_caches if "cache_only_layers" in name]  # none on earlier stages
        if names and get_tensor_model_parallel_rank() == 0:
            self._cache = kv_caches[names[0]]  # [blocks, slots, rows of a block, width]
            self._group = next(i for i, group in enumerate(self._groups) if names[0] in group.layer_names)
            config = self._vllm_config.speculative_config.draft_model_config.hf_config
            aux_layers = tuple(sorted(config.eagle_aux_hidden_state_layer_ids))[:-1]
            layout = Layout(aux_layers, self._cache.shape[3], self._cache.dtype)
            self._writer = RecordWriter(Settings.from_environment(), layout)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, None]:
        """The copies are queued on the model's stream, ahead of anything that could reuse the blocks."""
        if self._writer is None or not self.has_connector_metadata():
            return None, None
        requests = self._get_connector_metadata().requests
        for request in requests:
            start = first_wanted_row(request.ticket, request.tokens)
            pieces = read_pages(self._cache, request.blocks[self._group], start, len(request.tokens))
            self._writer.write_pieces(request.ticket, [request.tokens], range(self._cache.shape[1]), pieces)
        return {request.request_id for request in requests} or None, None

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is loaded, and nothing is saved layer by layer."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


class CaptureModel(ExtractHiddenStatesModel, SupportsPP):
    """It runs on the last stage alone, to which vLLM relays the states, so a pipeline needs no more of it.
    vLLM itself refuses the targets that cannot relay."""

    def forward(self, hidden_states: Tensor, intermediate_tensors: None = None) -> None:
        super().forward(hidden_states)


class DraftlessScheduler(Scheduler):
    """Capture's dummy draft tokens reach only the last stage, and the first would fail on them."""

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        pass
