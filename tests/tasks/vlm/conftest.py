import pytest

from tests.cases import vlm_models as tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Folders of tiny models, as `--model` takes them."""
    root = tmp_path_factory.mktemp("models")
    return {
        "paligemma": tiny.save_paligemma(root / "paligemma", 1),
        "paligemma2": tiny.save_paligemma(root / "paligemma2", 2),
        "smolvlm": tiny.save_smolvlm(root / "smolvlm"),
    }
