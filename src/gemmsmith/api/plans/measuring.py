"""The work of `gs.tune`."""

from __future__ import annotations

from gemmsmith.core.errors import ArgumentError, Error
from gemmsmith.dispatch.tuning import progress, store
from gemmsmith.dispatch.tuning.search import search
from gemmsmith.products.arguments import Arguments
from gemmsmith.products.request import describe
from gemmsmith.runtime import streams


def measure(arguments: Arguments) -> None:
    """Races the candidates and stores the winner."""
    problem = describe(arguments.request, arguments.gpu).problem
    if problem is not None:
        _refuse_capture(arguments)
        with progress.on_terminal(str(problem)) as show:
            found = search(problem, arguments.gpu, show, impl=arguments.request.impl)
        if not found.records:
            first = found.outcomes[0]
            raise Error(f"no candidate for {problem} passed its check. The first was {first}: {first.fault}")
        store.add(found.records)


def _refuse_capture(arguments: Arguments) -> None:
    device = arguments.request.a.device
    if device.kind == "cuda":
        stream = arguments.library.current_stream(device) if arguments.stream is None else arguments.stream
        if streams.is_capturing(device, stream):
            raise ArgumentError("gs.tune waits for the GPU, which a graph capture forbids: tune before it")
