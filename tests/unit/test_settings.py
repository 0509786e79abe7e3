import subprocess
import sys

import pytest

from drainer.settings import SettingsError, load_settings, parse_settings

BAD = {
    "maxDrainTimeout: soon": "maxDrainTimeout",
    "maxDrainTimeout: 0": "maxDrainTimeout",
    "mode: loud": "mode",
    "drift: {repiar: true}": "drift.repiar",
    "tracing: {endpoint: jaeger}": "tracing.endpoint",
    "haproxy: {fleets: [{namespace: a, preset: nginx}]}": "haproxy.fleets.0.preset",
    "haproxy: {fleets: [{namespace: a}]}": "haproxy.fleets.0: transport exec needs selector",
    "haproxy: {fleets: [{namespace: a, preset: haproxytech, transport: tcp}]}": "needs port",
    "haproxy: {fleets: [{namespace: a, preset: haproxytech, socket: '/s,exec=sh'}]}": "0.socket",
    "- a list": "the file",
    "a: [": "not YAML",
}


@pytest.mark.parametrize(("text", "field"), BAD.items())
def test_a_bad_setting_is_named_in_one_line(text, field):
    with pytest.raises(SettingsError) as raised:
        parse_settings(text)
    assert field in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_bad_setting_stops_the_process_at_start(tmp_path):
    (tmp_path / "config.yaml").write_text("drift: {after: soon}")
    command = [sys.executable, "-m", "drainer", "run", "--config", tmp_path / "config.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert done.stderr.count("\n") == 1
    assert "drift.after" in done.stderr


def test_a_preset_fills_in_what_is_not_spelled_out():
    text = "haproxy: {fleets: [{namespace: a, preset: haproxy-ingress, selector: {app: x, tier: y}}]}"
    (fleet,) = parse_settings(text).haproxy.fleets
    assert (fleet.selector, fleet.socket) == ("app=x,tier=y", "/var/run/haproxy/master.sock")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "config.yaml").write_bytes("maxDrainTimeout: 90\r\nmode: observe\r\n".encode(encoding))
    settings = load_settings(tmp_path / "config.yaml")
    assert (settings.max_drain_timeout, settings.observing) == (90, True)
