import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError


def require_model(name):
    """Skip the test if a model can be neither downloaded nor found in the cache."""
    try:
        hf_hub_download(name, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip(f"Hugging Face cannot be reached, and {name} is not in its cache")
