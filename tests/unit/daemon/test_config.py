import re
from pathlib import Path

import pytest

from rangegate.common.errors import SetupError
from rangegate.daemon.config import (
    Config,
    get_restart_required_keys,
    load_config,
)


@pytest.fixture
def load_config_text(tmp_path):
    def load_config_text(text):
        (tmp_path / "site.toml").write_bytes(text.encode())
        return load_config(tmp_path / "site.toml")

    return load_config_text


def test_documented_defaults_equal_actual_defaults(load_config_text):
    page = (Path(__file__).parents[3] / "docs/reference/configuration.md").read_text()
    assert load_config_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]) == Config()


def test_config_with_bom_and_crlf_loads(load_config_text):
    config = load_config_text(
        '\ufeffcheckpoint = "Tür 1"\r\n[false_accepts]\r\nidentify = 1e-4\r\n'
    )
    assert (config.checkpoint, config.false_accepts.operating_point.target_fpir) == ("Tür 1", 1e-4)


def test_restart_required_keys_use_toml_names(load_config_text):
    running_config = load_config_text("scanner.driver = 'a'")
    new_config = load_config_text(
        "events = {publish = 'ipc://a', expiry_s = 1}\nscanner = {driver = 'b', timeout_s = 5}"
    )
    changed_keys = get_restart_required_keys(running_config, new_config)
    assert changed_keys == ["events.publish", "scanner.driver"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("chekpoint = 'a'", "chekpoint"),
        ("checkpoint = ''", "checkpoint"),
        ("events.expiry = 1", "expiry"),
        ("events.expiry_s = 3600", "events.expiry_s"),
        ("events.expiry_s = nan", "events.expiry_s"),
        ("events.publish = 'tcp://0.0.0.0:5555'", "publish"),
        ("events.publish = 'ipc://@abstract'", "publish"),
        (f"events.publish = 'ipc://{'x' * 108}'", "107 bytes"),
        ("events = {publish = 'ipc://a', publish_replay = 'ipc://a'}", "must differ"),
        ("false_accepts.identify = 0.5", "identify"),
        ("false_accepts.claim = nan", "claim"),
        ("zone.far_mm = nan", "far_mm"),
        ("zone = {near_mm = 900, far_mm = 800}", "near_mm"),
        ("[embedding]", "folder"),
        ("[scanner]", "driver"),
        ("checkpoint = lobby", "line 1"),
        pytest.param("a." * 30_000 + "a = 1", "dots", id="a long dotted key"),
        pytest.param("a." * 40_000 + "a = 1", "larger than", id="an oversized file"),
    ],
)
def test_invalid_setting_is_named_in_error(load_config_text, text, expected_message):
    with pytest.raises(SetupError, match=f"site.toml: .*{expected_message}"):
        load_config_text(text)
