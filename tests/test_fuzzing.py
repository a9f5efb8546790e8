from tests import fuzzing


def test_a_damaged_model_converts_or_is_refused(tmp_path):
    outcomes, crashes = fuzzing.sweep(fuzzing.convert_damaged_model, list(fuzzing.valid_models()), range(300), tmp_path)
    assert not crashes, "\n".join(crashes)
    assert outcomes["accepted"] > 10 and outcomes["refused"] > 100


def test_a_damaged_package_runs_or_is_refused(tmp_path):
    packages = list(fuzzing.valid_packages(tmp_path))
    outcomes, crashes = fuzzing.sweep(fuzzing.use_damaged_package, packages, range(150), tmp_path)
    assert not crashes, "\n".join(crashes)
    assert outcomes["accepted"] > 10 and outcomes["refused"] > 50
