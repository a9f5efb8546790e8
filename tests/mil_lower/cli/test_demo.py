import json

from click.testing import CliRunner

from mil_lower.cli.demo import demo


def test_the_demo_removes_most_of_the_noise():
    result = CliRunner().invoke(demo, ["--json"])
    figures = json.loads(result.stdout)
    assert result.exit_code == 0
    assert abs(figures["snr_before_db"] - 1.43) < 0.2  # 10·log10((0.5² / 2) / 0.3²)
    assert figures["snr_after_db"] > figures["snr_before_db"] + 15
    assert figures["agreement_db"] > 55
