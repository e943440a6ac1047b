import subprocess

from tests.gateways import programs


def test_the_systemd_unit_is_well_formed(tmp_path):
    unit = (programs.CONFIGS / "draftwood.service").read_text()
    (tmp_path / "draftwood.service").write_text(unit.replace("/opt/draftwood/bin/draftwood", "/bin/true"))
    command = [programs.program("systemd-analyze"), "verify", tmp_path / "draftwood.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "draftwood.service" not in result.stderr
