"""The JSON form of the typed result and state documents."""

import json

import pytest

from cofit.broker.core.document import build_result, build_state
from cofit.common.protocol.document import ResultDocument, StateDocument

from support.web_server import TRUTH, create_network

NETWORK_KEYS = ["schema", "rounds", "model", "interval", "topology", "evicted"]


@pytest.mark.parametrize("truth", [TRUTH, None])
@pytest.mark.parametrize("elapsed_seconds", [0, 5])
def test_json_round_trip_preserves_keys_order_and_values(truth, elapsed_seconds):
    network = create_network(truth=truth)
    network.run_for(elapsed_seconds)
    for build_document, document_type in ((build_result, ResultDocument), (build_state, StateDocument)):
        text = json.dumps(build_document(network.broker).to_dict(), allow_nan=False)
        assert json.dumps(document_type.model_validate(json.loads(text)).to_dict()) == text


@pytest.mark.parametrize(("truth", "error_keys"), [(TRUTH, ["error", "alone_error"]), (None, [])])
def test_optional_keys_are_omitted_and_key_order_is_stable(truth, error_keys):
    network = create_network(truth=truth)
    network.run_for(5)
    result, state = build_result(network.broker).to_dict(), build_state(network.broker).to_dict()
    assert list(result) == [*NETWORK_KEYS, "agents"]
    assert list(state) == [*NETWORK_KEYS, "phase", "step", "total_steps", "generation", "agents"]
    agent_keys = list(result["agents"]["north"])
    assert "polynomials" not in agent_keys
    assert agent_keys[agent_keys.index("monitoring") + 1 :] == error_keys
    assert list(state["agents"]["north"]) == [*agent_keys, "status", "round", "ended", "counters"]
