from tests.demo.clicks_page import run_commands


def test_the_second_tutorials_pytorch_model_learns(tmp_path, monkeypatch):
    run_commands(tmp_path, monkeypatch, "torch")
