"""Another model is moved to the path that a server was started on."""

import pytest

from tests.support.faults import ROUTER
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import serve
from tests.support.swaps import REQUEST, exchange, greedy_text, save_model, served_text


@pytest.mark.slow
@pytest.mark.parametrize("process", ["ray::Rank", ROUTER])
def test_the_old_answers_or_a_refusal_and_never_a_mix(tmp_path, process):
    folder, other = save_model(tmp_path / "served"), save_model(tmp_path / "other", other=True)
    expected = greedy_text(folder)
    assert expected != greedy_text(other)
    with serve(folder, *QUICK_FLAGS) as server:
        exchange(folder, other)
        assert served_text(server) == expected
        # The first grammar, in the router's trial and in the rank.
        assert served_text(server, structured_outputs={"choice": ["ferry"]}) == "ferry"

        [own] = server.processes_named(process)
        own.kill()
        server.wait_for_line("no longer holds the model that the service started with", 90)
        assert "tokenizer.json" in server.log
        assert server.request("POST", "/v1/completions", REQUEST)[0] == 503

        exchange(folder, other)
        server.wait_until(server.is_healthy, 120)
        assert served_text(server) == expected
