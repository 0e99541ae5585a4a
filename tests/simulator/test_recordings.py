"""The simulator against what an H200 gave for the same probes. record.py makes the recording."""

from pathlib import Path

import numpy as np
import pytest

from support.probes import PROBES, as_bytes, outputs

RECORDING = Path(__file__).parent / "recordings" / "h200.npz"


@pytest.fixture(scope="module")
def recording():
    with np.load(RECORDING) as archive:
        return dict(archive)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("name", PROBES)
def test_the_simulator_agrees_with_the_card(name, recording):
    k, tolerance = PROBES[name].build(), PROBES[name].tolerance
    k.run()
    results = outputs(k)
    assert len(recording[name]) == len(as_bytes(results))
    boundaries = np.cumsum([result.nbytes for result in results])[:-1]
    for result, raw in zip(results, np.split(recording[name], boundaries), strict=True):
        simulated, recorded = result.ravel(), raw.copy().view(result.dtype)
        if tolerance:
            bound = tolerance * float(np.abs(recorded).max())
            np.testing.assert_allclose(simulated.astype(float), recorded.astype(float), rtol=0, atol=bound)
        else:
            # A NaN may have any bits.
            compared, bits = ~(np.isnan(simulated) & np.isnan(recorded)), f"u{result.itemsize}"
            np.testing.assert_array_equal(simulated[compared].view(bits), recorded[compared].view(bits))
