"""The JSON and the exit codes of every release still hold."""

from tests.support.interface import json_facts, lost_since_releases


def test_no_key_type_or_exit_code_is_lost(tmp_path, index):
    assert lost_since_releases("json", json_facts(tmp_path, index)) == []
