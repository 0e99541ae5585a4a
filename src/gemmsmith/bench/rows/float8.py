"""Training under `precision="float8"`, against PyTorch in bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gemmsmith.api.layers import gated_mlp
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows.models import compare_layers, plain_mlp
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import FLOAT8_MLP, Workload

# Each rounded factor adds 2.7% to the norm of the error, in quadrature. About six lead to a gradient.
_TOLERANCE = 0.08


def _mlp_row(bench: Workbench, workload: Workload) -> Measurement:
    torch = torch_with_cuda()
    tokens, width, hidden = 8192, 4096, 14336
    torch.manual_seed(0)
    with torch.device(str(bench.device)):
        shapes = (hidden, width), (hidden, width), (width, hidden)
        arguments = [torch.randn(tokens, width), *(torch.randn(x) * x[1] ** -0.5 for x in shapes)]
        arguments = [x.bfloat16() for x in arguments]
    ours = functools.partial(gated_mlp, precision="float8")
    try:
        layers = {"ours": ours, "PyTorch": plain_mlp, "torch.compile": torch.compile(plain_mlp)}
        return compare_layers(layers, arguments, _TOLERANCE, workload.seconds)
    finally:
        torch.cuda.empty_cache()


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {FLOAT8_MLP: _mlp_row}
