"""Where a server keeps its state, which its user's clients need to know too."""

from pathlib import Path

import platformdirs


def default_state_dir() -> Path:
    return platformdirs.user_state_path("opwire", appauthor=False)
