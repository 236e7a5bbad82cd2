"""From a name, a folder or a torch module to a loaded model."""
