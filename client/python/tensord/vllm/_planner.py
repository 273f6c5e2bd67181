"""The scheduler's half of the connector: it decides which blocks are loaded and saved, and under which names."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensord.vllm._finder import Finder
from tensord.vllm._keys import Keys, Medium
from tensord.vllm._messages import Adapter, Counts, Load, Report, Save, Step
from tensord.vllm._models import Model, Models
from tensord.vllm._origins import Origins

# In `kv_transfer_params`: how many blocks the engine that prefilled is saving.
_PROMISED = "tensord_blocks"


class _Request:
    """What the planner keeps for one of vLLM's requests."""

    def __init__(self, request: Any, block_size: int) -> None:
        self.request = request
        self.keys = Keys(request, block_size)
        lora = request.lora_request
        self.adapter = Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path) if lora else None
        params = request.kv_transfer_params
        self.params: Mapping[str, Any] = params if isinstance(params, Mapping) else {}
        self.arrival = time.monotonic()
        # It loads once between preemptions, or a name that is there but cannot be loaded would hold it up for ever.
        self.loaded_in: int | None = None
        self.local_blocks = 0
        self.wanted_blocks = 0

        # The rest starts anew whenever the request is given its first blocks.
        self.blocks: list[int] = []
        # What all its blocks were computed with, or None if they are a mixture.
        self.model: Model | None = None
        self.inherited_tokens = 0
        self.offered_blocks = 0

    def final_blocks(self) -> int:
        """How many blocks have a key, and bytes that will not change."""
        done = self.request.num_computed_tokens - self.request.num_in_flight_tokens
        # What it has inherited may still be loading, or be computed by another request of the same step.
        return self.keys.within(done) if done > self.inherited_tokens else 0


class Planner:
    """A block is saved only if it, and every block before it, was computed with the model that it is named after.

    That needs care because vLLM keeps its requests and its prefix cache when weights or adapters are replaced.
    """

    def __init__(self, block_size: int, workers: int, *, loads: bool, saves: bool, timeout: float) -> None:
        self._block_size = block_size
        self._loads = loads
        self._saves = saves
        self._timeout = timeout
        self._models = Models(workers)
        self._finder = Finder(self._models, workers)
        self._requests: dict[str, _Request] = {}
        self._finished: list[tuple[_Request, int]] = []
        self._origins = Origins()
        self._step = Step()
        self._workers_are_saving = False
        self._counts = Counts()

    def add(self, request: Any) -> None:
        self._requests[request.request_id] = _Request(request, self._block_size)

    def find(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens can be loaded after those in the engine's own cache, or None until that is known."""
        state = self._requests[request.request_id]
        state.local_blocks = local_tokens // self._block_size
        # The last token is always computed, for its logits.
        blocks = range(state.local_blocks, state.keys.within(request.num_tokens - 1))
        state.wanted_blocks = len(blocks) if self._may_load(state) else 0
        if not state.wanted_blocks:
            return 0
        promised = state.params.get(_PROMISED)
        promised = promised if isinstance(promised, int) else 0
        deadline = state.arrival + self._timeout
        found = self._finder.find(request.request_id, state.adapter, state.keys, blocks, promised, deadline)
        return None if found is None else found * self._block_size

    def _may_load(self, state: _Request) -> bool:
        request = state.request
        # Such an adapter is read again when the request runs, so what is loaded now says nothing about it.
        rereads_adapter = request.lora_request is not None and request.lora_request.load_inplace
        has_loaded = state.loaded_in == request.num_preemptions
        return self._loads and not (request.skip_reading_prefix_cache or rereads_adapter or has_loaded)

    def admit(self, request: Any, blocks: Sequence[int], found_tokens: int) -> None:
        """The request has been given these blocks: to load into, to start with, or to go on with after a load."""
        state = self._requests[request.request_id]
        if request.num_computed_tokens > 0:
            state.inherited_tokens = request.num_computed_tokens
            self._grow(state, blocks[len(state.blocks) :])
            return

        self._finder.forget(request.request_id)
        model = self._models.current(state.adapter)
        first = state.local_blocks
        state.blocks = list(blocks[:first])
        state.model = model if self._origins.blocks_match(state.blocks, model, state.keys) else None
        state.inherited_tokens = first * self._block_size + found_tokens
        state.offered_blocks = 0
        self._grow(state, blocks[first:])

        found = found_tokens // self._block_size
        self._counts.update(hit_blocks=found, missed_blocks=state.wanted_blocks - found)
        if found:
            state.loaded_in = request.num_preemptions
            names = state.keys.names(model.hash, first, first + found)
            load = Load(request.request_id, state.adapter, model.fingerprints, names, state.blocks[first:][:found])
            self._step.loads.append(load)

    def _grow(self, state: _Request, blocks: Sequence[int]) -> None:
        self._origins.set_blocks(blocks, len(state.blocks), state.model, state.keys)
        state.blocks += blocks
        self._step.reused.update(blocks)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for the engine that will decode, if there is one."""
        self._finder.forget(request.request_id)
        state = self._requests.pop(request.request_id, None)
        if state is None:
            return None
        final = state.final_blocks()
        # The reports of its last step are yet to come, so its blocks are offered with the next.
        self._finished.append((state, final))
        return {_PROMISED: final} if self._saves and state.params.get("do_remote_decode") else None

    def encode(self, media: Mapping[str, Sequence[int]], dropped: Iterable[str]) -> None:
        """The step encodes these media of each request, and has dropped those with these identifiers."""
        self._origins.drop_encoded(dropped)
        for request, indexes in media.items():
            state = self._requests[request]
            for index in indexes:
                medium = state.keys.media[index]
                self._origins.set_encoded(medium, self._encoder(state, medium))

    def _encoder(self, state: _Request, medium: Medium) -> Model:
        return self._models.current(state.adapter if medium.depends_on_adapter else None)

    def _check_media(self, state: _Request) -> None:
        for medium in state.keys.media:
            if state.model and not self._origins.encoded_matches(medium, self._encoder(state, medium)):
                state.model = None
                first = max(state.local_blocks, medium.block)
                self._origins.set_blocks(state.blocks[first:], first, None, state.keys)

    def plan(self, scheduled: Iterable[str], new_blocks: Mapping[str, Sequence[int]]) -> Step:
        """`new_blocks` are those that running requests have been given in this step."""
        for request, blocks in new_blocks.items():
            self._grow(self._requests[request], blocks)
        for load in self._step.loads:
            self._check_media(self._requests[load.request])
        for request in scheduled:
            state = self._requests[request]
            self._check_media(state)
            self._step.adapters.add(state.adapter)
            self._offer(state, state.final_blocks())
        for state, final in self._finished:
            self._offer(state, final)
            if model := self._model_to_name_after(state):
                self._step.used.append(state.keys.names(model.hash, 0, final))
        self._finished.clear()

        step, self._step = self._step, Step()
        step.look_ups = self._finder.take_look_ups()
        return step

    def _model_to_name_after(self, state: _Request) -> Model | None:
        model = self._models.current(state.adapter)
        return model if model is state.model and model.fingerprints else None

    def _offer(self, state: _Request, end: int) -> None:
        """Inherited blocks are offered too, since the pool may have lost them."""
        first = state.offered_blocks
        if self._saves and end > first and (model := self._model_to_name_after(state)):
            self._step.saves.append(Save(state.keys.names(model.hash, first, end), state.blocks[first:end]))
            state.offered_blocks = end

    def update(self, reports: Sequence[Report]) -> None:
        """Takes the workers' reports of one step."""
        self._models.update(reports)
        self._finder.update(reports)
        self._workers_are_saving = any(report.saving for report in reports)

    def reset(self) -> None:
        """The engine is about to drop its blocks, or has been told that its weights have changed."""
        self._finished.clear()
        self._step.weights_may_have_changed = True

    def needs_a_step(self) -> bool:
        return bool(self._finished) or self._workers_are_saving

    def take_counts(self) -> Counts:
        taken, self._counts = self._counts, Counts()
        return taken
