"""Nodes on machines that share their user's home."""

import os
import sys

import pytest

from opwire.runtime.network.local_token import announced, local_server


@pytest.mark.skipif(sys.platform != "linux", reason="only there do records name their machine")
def test_each_machine_has_its_own_record_of_an_address(tmp_path, monkeypatch):
    token, here = tmp_path / "token", os.uname()
    token.write_text("secret")
    with announced("127.0.0.1", 8470, token):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(os, "uname", lambda: os.uname_result((here[0], "other", *here[2:])))
            assert local_server("127.0.0.1", 8470) is None
            with announced("127.0.0.1", 8470, token):
                assert local_server("127.0.0.1", 8470) == ("127.0.0.1", "secret")
        assert local_server("127.0.0.1", 8470) == ("127.0.0.1", "secret")
