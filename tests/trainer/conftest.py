import pytest


@pytest.fixture(autouse=True)
def offline(trainer_on_one_gpu, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CI", "1")  # or TRL would send telemetry
