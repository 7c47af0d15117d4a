"""The trained models that are installed with the package."""

from pathlib import Path

# In a checkout, this is a symbolic link to models/. A wheel contains the files themselves.
MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
